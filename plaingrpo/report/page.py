"""From a template to a page. Whatever a template is given stays text."""

import html
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from plaingrpo.console import count, escape, excerpt, fold_repeats, shorten
from plaingrpo.run_folder import disk


def inline(file: Path) -> str | None:
    """A page as a notebook shows it: in a frame, so that its style does not act on the notebook."""
    if not file.is_file():  # such as a Page's `.parent`, which is a Page too
        return None
    source = html.escape(file.read_text("utf-8"))
    return f'<iframe srcdoc="{source}" style="width: 100%; height: 40em; background: white"></iframe>'


class Page(type(Path())):  # type: ignore[misc]  # Before Python 3.12, Path itself cannot be subclassed.
    """The path of a page. As the last value of a notebook's cell, it shows the page."""

    _repr_html_ = inline


def write_page(file: Path, template: str, **values: Any) -> Path:
    templates = Environment(
        loader=PackageLoader("plaingrpo.report"),
        autoescape=True,
        finalize=_without_controls,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {
        "counted": count,
        "excerpt": excerpt,
        "shorten": shorten,
        "fold_repeats": fold_repeats,
    }
    disk.write(file, templates.get_template(template).render(values).encode())
    return Page(file)


def _without_controls(value: Any) -> str:
    """Autoescaping leaves control characters in, and some of them would turn the text around."""
    return value if isinstance(value, Markup) else escape(str(value))
