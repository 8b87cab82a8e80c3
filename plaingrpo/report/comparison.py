"""Several runs on one page. Runs that differ in nothing but their seed become one arm."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from plaingrpo import UserError
from plaingrpo.config.options import as_flags, as_list
from plaingrpo.config.settings import differing_settings, settings_of
from plaingrpo.console import count, warn
from plaingrpo.report.charts import charts_of
from plaingrpo.report.curves import colour, series, with_spread
from plaingrpo.report.page import write_page
from plaingrpo.report.task import task_in_words
from plaingrpo.run_folder import log_files, run_file

_SCRIPT = "the training script"  # two of a run's settings
_FUNCTIONS = "the code of the functions"
_SPLITS = {"reward": "training", "eval_reward": "evaluation", "eval_greedy_reward": "greedy"}


class _Run(NamedTuple):
    folder: Path
    config: dict[str, Any]
    settings: dict[str, Any]  # all that could change its curves, but for the seed


class _Line(NamedTuple):
    """An arm, in the page's table."""

    label: str
    colour: str
    folders: list[str]
    last_rewards: dict[str, str]  # for each split


def compare_runs(folders: Sequence[str | os.PathLike[str]], output: str | os.PathLike[str]) -> Path:
    """Write one page that overlays the runs' curves."""
    paths = dict.fromkeys(Path(folder).expanduser().resolve() for folder in folders)
    runs = [_read(path) for path in paths]
    output = Path(output).expanduser()
    if output.suffix.lower() not in (".html", ".htm") or not runs:
        raise UserError(f"name at least one run, and an output that ends in .html (it is {output})")

    arms: dict[int, list[_Run]] = {}  # by the number of the arm's first run
    for run in runs:
        first = next(
            n for n, other in enumerate(runs) if not differing_settings(run.settings, other.settings)
        )
        arms.setdefault(first, []).append(run)
    lines = []
    curves = []
    repeats = []
    for n, arm in enumerate(arms.values()):
        names = [run.folder.name for run in arm]
        lines.append(_Line(_label(arm[0], runs), colour(n), names, _last_rewards(arm)))
        curves.append([log_files.curves(run.folder) for run in arm])
        repeats += _repeated_seeds(arm)
    for repeat in repeats:
        warn(repeat)
    write_page(
        output,
        "comparison.html",
        title=count(len(runs), "run"),
        tasks=list(dict.fromkeys(task_in_words(run.config) for run in runs)),
        repeats=repeats,
        splits=[split for split in _SPLITS.values() if any(split in line.last_rewards for line in lines)],
        arms=lines,
        charts=charts_of(curves),
    )
    return output


def _read(folder: Path) -> _Run:
    config = run_file.read_run(folder)
    settings = settings_of(config, folder)
    del settings["--seed"]
    settings.setdefault(_SCRIPT, config["inputs"].get("program", "grpo.py"))  # format 1 kept no copy of it
    return _Run(folder, config, settings)


def _label(run: _Run, runs: list[_Run]) -> str:
    """What sets this run apart from any of the others."""
    differing = {name for other in runs for name in differing_settings(run.settings, other.settings)}
    inputs = run.config["inputs"]
    files = {_SCRIPT: inputs.get("program", "grpo.py"), _FUNCTIONS: ", ".join(inputs.get("code", ()))}
    versions = []
    flags = {}
    for name in sorted(differing):
        value = run.settings[name]
        if name.startswith("--"):
            flags[name.removeprefix("--")] = "none" if value is None else value
        else:
            versions.append(f"{files.get(name, name)} (version {'_'.join(as_list(value))})")
    return " ".join([*versions, as_flags(flags)]).strip() or "The same options"


def _repeated_seeds(arm: list[_Run]) -> list[str]:
    by_seed: dict[Any, list[str]] = {}
    for run in arm:
        by_seed.setdefault(run.config.get("seed"), []).append(str(run.folder))
    return [
        f"seed {seed} is repeated, in {' and '.join(folders)}. These are not independent runs, so their "
        "arm's mean counts that seed more than once, and its spread is too small."
        for seed, folders in by_seed.items()
        if len(folders) > 1
    ]


def _last_rewards(arm: list[_Run]) -> dict[str, str]:
    """For each split, over the runs' last rewards, if all of them have one at the same update."""
    logs = [log_files.comparable(run.folder) for run in arm]
    cells = {}
    for name, split in _SPLITS.items():
        ends = []
        for records in logs:
            ends.append([record for record in records if name in record][-1:])
        for values in series(ends, name).values():
            cells[split] = with_spread(values)
    return cells
