"""report.html: the page of one run."""

import os
from pathlib import Path

from plaingrpo import UserError
from plaingrpo.console import warn
from plaingrpo.report.charts import charts_of
from plaingrpo.report.page import write_page
from plaingrpo.report.samples import samples_of
from plaingrpo.report.task import task_in_words
from plaingrpo.run_folder import log_files, run_file

_REWARDS = {"eval_greedy_reward": "Greedy", "reward": "Training reward"}
_SETTINGS = (
    "task model train_file replay loss_type num_generations generation_batch_size max_completion_length "
    "temperature learning_rate beta seed"
).split()


def write_report(folder: str | os.PathLike[str]) -> Path:
    """Write report.html into a run folder, from whatever the run has logged so far."""
    folder = Path(folder).expanduser()
    config = run_file.read_run(folder)
    records = log_files.comparable(folder)
    labels = {"eval_reward": log_files.evaluation_words(folder)} | _REWARDS
    write_page(
        folder / "report.html",
        "run.html",
        title=folder.absolute().name,
        task=task_in_words(config),
        updates=records[-1]["step"] if records else None,
        rewards={label: log_files.first_and_last(records, name) for name, label in labels.items()},
        settings={name: str(config[name]) for name in _SETTINGS if config.get(name) is not None},
        charts=charts_of([[log_files.curves(folder)]]),
        samples=samples_of(folder),
    )
    return folder / "report.html"


def write_or_warn(folder: Path) -> None:
    """A report that cannot be written must not hide why the run ended, or fail one that went well."""
    try:
        write_report(folder)
    except UserError as error:
        warn(f"there is no report: {error}")
