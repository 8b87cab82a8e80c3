"""From a template to a page. Whatever a template is given stays text."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from plaingrpo.console import count, escape, excerpt, shorten
from plaingrpo.run_folder import disk


def write_page(file: Path, template: str, **values: Any) -> None:
    templates = Environment(
        loader=PackageLoader("plaingrpo.report"),
        autoescape=True,
        finalize=_without_controls,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"counted": count, "excerpt": excerpt, "shorten": shorten}
    disk.write(file, templates.get_template(template).render(values).encode())


def _without_controls(value: Any) -> str:
    """Autoescaping leaves control characters in, and some of them would turn the text around."""
    return value if isinstance(value, Markup) else escape(str(value))
