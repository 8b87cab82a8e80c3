"""report.html: the page of one run."""

from pathlib import Path

from plaingrpo import AnyPath, UserError, Values
from plaingrpo.config.fields import Fields
from plaingrpo.config.options import defaults
from plaingrpo.config.settings import settings_of
from plaingrpo.console import warn
from plaingrpo.report.charts import charts_of
from plaingrpo.report.page import write_page
from plaingrpo.report.samples import samples_of
from plaingrpo.run_folder import log_files, run_file
from plaingrpo.run_folder.outcome import Outcome

_ALWAYS_SHOWN = "loss_type num_generations max_completion_length temperature learning_rate beta seed".split()


def write_report(folder: AnyPath) -> Path:
    """Write report.html into a run folder, from whatever the run has logged so far.

    In a notebook, the result shows the page.
    """
    folder = Path(folder).expanduser()
    config = run_file.read_run(folder)
    records = log_files.metrics(folder)
    return write_page(
        folder / "report.html",
        "run.html",
        title=folder.absolute().name,
        updates=records[-1]["step"] if records else None,
        outcome=Outcome(folder),
        options=_options(settings_of(config, folder)),
        charts=charts_of([[log_files.curves(folder)]]),
        samples=samples_of(folder),
    )


def _options(settings: Values) -> dict[str, str]:
    """The usual ones, and each that is not at its default. An edited copy's own options have none here."""
    usual = defaults(Fields)
    shown = {}
    for flag, value in settings.items():
        name = flag.removeprefix("--")
        if name != flag and (name in _ALWAYS_SHOWN or value not in (None, usual.get(name))):
            shown[name] = ", ".join(map(str, value)) if isinstance(value, list) else str(value)
    return shown


def write_or_warn(folder: Path) -> None:
    """A report that cannot be written must not hide why the run ended, or fail one that went well."""
    try:
        write_report(folder)
    except UserError as error:
        warn(f"there is no report: {error}")
