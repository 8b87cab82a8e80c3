"""From a template to a page. Whatever a template is given stays text."""

import html
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from plaingrpo import Json
from plaingrpo.config.options import as_list
from plaingrpo.console import count, escape, excerpt, fold_repeats, shorten
from plaingrpo.run_folder import disk

_BUILT_IN_TASKS = {
    "sort": "to sort four digits: after 3141= the right answer is 1134",
    "addition": "to add two numbers of two digits, and to reply with the sum alone",
    "gsm8k": "to solve GSM8K's word problems in school arithmetic",
    "shapes": "to name the colour and the shape in a small picture",
    "guess": "to find a secret from 1 to 7, hearing 'higher' or 'lower' after each wrong guess",
}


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


def task_in_words(config: Json) -> str:
    """What a run was asked to learn, as the end of a sentence that begins "The task is"."""
    if config.get("replay"):
        return "to learn from recorded groups"
    if "train_dataset" in config["inputs"]["arguments"]:
        return "to answer the prompts that were passed from Python"
    files = config.get("train_file")
    if config.get("task") in _BUILT_IN_TASKS and (not files or "/gsm8k" in str(files)):
        return _BUILT_IN_TASKS[config["task"]]
    names = [Path(file).name for file in as_list(files or config.get("eval_file"))]
    return f"to answer the prompts in {', '.join(names) or 'its data'}"
