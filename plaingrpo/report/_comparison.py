"""Several runs on one page. Runs that differ in nothing but their seed become one arm."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from plaingrpo import UserError, run_folder
from plaingrpo.config import NOT_OPTIONS, Config, as_flags, declared
from plaingrpo.console import count, warn
from plaingrpo.report._charts import charts_of
from plaingrpo.report._curves import colour, series, with_spread
from plaingrpo.report._page import write_page
from plaingrpo.report._task import task_in_words

_DIGEST_SHOWN = 7  # characters
_SPLITS = {"reward": "training", "eval_reward": "evaluation", "eval_greedy_reward": "greedy"}
_INPUTS = {
    "model": "model",
    "train_data": "data",
    "eval_data": "evaluation data",
    "sft_data": "demonstrations",
}


class _Run(NamedTuple):
    folder: Path
    config: dict[str, Any]
    settings: dict[str, Any]  # the options that could change its curves, but for the seed
    versions: dict[
        str, str
    ]  # the name of its script, its model, its data and each file of functions, by digest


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

    arms: dict[str, list[_Run]] = {}
    for run in runs:
        arms.setdefault(json.dumps([run.settings, sorted(run.versions)], sort_keys=True), []).append(run)
    lines = []
    curves = []
    repeats = []
    for n, arm in enumerate(arms.values()):
        names = [run.folder.name for run in arm]
        lines.append(_Line(_label(arm[0], runs), colour(n), names, _last_rewards(arm)))
        curves.append([run_folder.curves(run.folder) for run in arm])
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
    config = run_folder.read_run(folder)
    inputs = config["inputs"]
    program = inputs.get("program", "grpo.py")
    versions = {run_folder.program_digest(folder) or program: program}  # format 1 kept no copy of it
    versions |= {digest: name for name, digest in inputs.get("code", {}).items()}
    if config.get("eval_holdout") and inputs.get("data_files"):  # the seed splits the rows, but not the files
        inputs = {"model": inputs["model"], "train_data": inputs["data_files"]}
    versions |= {inputs[key]: name for key, name in _INPUTS.items() if inputs.get(key)}
    return _Run(folder, config, _settings(config), versions)


def _settings(config: dict[str, Any]) -> dict[str, Any]:
    options = declared(Config)
    settings = {name: option.default for name, option in options.items()} | config
    for name in config.get("derived", ()):  # nobody chose these
        settings[name] = None
    inputs = config["inputs"]  # these also name the functions that were passed from Python
    settings |= {"reward": inputs.get("rewards"), "env": inputs.get("env"), "tools": inputs.get("tools")}

    of_the_folder = [name for name, option in options.items() if option.topic == "The run folder"]
    for name in ["seed", *NOT_OPTIONS, *of_the_folder]:
        settings.pop(name, None)
    return settings


def _label(run: _Run, runs: list[_Run]) -> str:
    """What sets this run apart from any of the others."""
    words = []
    for digest, name in run.versions.items():
        if any(digest not in other.versions for other in runs):
            words.append(f"{name} (version {digest[:_DIGEST_SHOWN]})")
    differing = {}
    for name, value in run.settings.items():
        if any(other.settings.get(name) != value for other in runs):
            differing[name] = "none" if value is None else value
    if differing:
        words.append(as_flags(differing))
    return " ".join(words) or "The same options"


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
    logs = [run_folder.metrics(run.folder) for run in arm]
    cells = {}
    for name, split in _SPLITS.items():
        ends = []
        for records in logs:
            ends.append([record for record in records if name in record][-1:])
        for values in series(ends, name).values():
            cells[split] = with_spread(values)
    return cells
