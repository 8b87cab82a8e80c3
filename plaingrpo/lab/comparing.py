"""`compare`: the command that a lab's script becomes, or a call in a notebook's cell."""

import os
import sys
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch

from plaingrpo import AnyPath, UserError, Values
from plaingrpo.command.exit import exit_status
from plaingrpo.command.parser import Parser
from plaingrpo.console import say, warn
from plaingrpo.lab.runs import Run, notes_of, records_of, run_arms, script_file
from plaingrpo.lab.table import Results, as_csv, as_text, table_of
from plaingrpo.report import curves
from plaingrpo.report.comparison import Arm, write_comparison
from plaingrpo.report.page import inline
from plaingrpo.run_folder import disk

_SEEDS = range(20, 25)
_MOST_JOBS = 8  # by default; each loads its own torch


class Comparison(NamedTuple):
    """What `compare` returns, for an analysis of your own. In a notebook, it shows the report."""

    folder: Path  # of the table, the picture, the report and the runs
    records: Results  # for each arm, what its run on each seed yielded

    def _repr_html_(self) -> str | None:
        return inline(self.folder / "report.html")


def compare(
    run: Run,
    arms: dict[str, Values],
    metrics: dict[str, str],
    jobs: int | None = None,
    seeds: Iterable[int] = _SEEDS,
    output_dir: AnyPath | None = None,
) -> Comparison:
    """Run each arm on each seed, and show `metrics` as a table, a CSV file, a picture and a report.

    `run(**options)` returns what `train` yields. It gets an arm's options, with seed, output_dir and
    disable_tqdm. `metrics` gives the title for each name in the records.
    In a script, call this under a `__main__` guard. The last three arguments are then the defaults of its
    flags, and a finished run is skipped unless a file that it read has changed.
    In a notebook, every run is made afresh in this process, one at a time.
    """
    script = script_file()
    if not script:
        return _compare(run, arms, metrics, 1, seeds, output_dir or "runs/compare")
    if jobs is None:  # Runs on a CUDA card would share its memory.
        jobs = 1 if torch.cuda.is_available() else min(os.cpu_count() or 1, _MOST_JOBS)
    parser = Parser(description=sys.modules["__main__"].__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=list(seeds), help="default: %(default)s")
    parser.add_argument("--jobs", type=int, default=jobs, help="runs at a time (default: %(default)s)")
    folder = output_dir or Path("runs", script.stem)
    parser.add_argument("--output_dir", default=folder, help="holds all the runs (default: %(default)s)")
    with exit_status():
        return _compare(run, arms, metrics, **parser.flags())


def _compare(
    run: Run,
    arms: dict[str, Values],
    metrics: dict[str, str],
    jobs: int,
    seeds: Iterable[int],
    output_dir: Any,
) -> Comparison:
    seeds = list(dict.fromkeys(seeds))
    if min(len(arms), len(metrics), len(seeds), jobs) < 1:
        raise UserError("compare needs at least one arm, one metric, one seed and one job")
    folder = Path(output_dir).expanduser().absolute()
    with disk.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    with disk.locked(folder):
        folders = run_arms(run, arms, seeds, folder, jobs)
    results = {arm: list(map(records_of, paths)) for arm, paths in folders.items()}

    table = table_of(results, list(metrics))
    disk.write(folder / "table.csv", as_csv(table, metrics.values()))
    say(f"Mean ± standard deviation over seeds {', '.join(map(str, seeds))}")
    say(as_text(table, metrics.values()))
    shown = [Arm(arm, folders[arm], runs, curves.last_values(runs, metrics)) for arm, runs in results.items()]
    write_comparison(folder / "report.html", shown, notes_of(folders))
    if find_spec("matplotlib"):
        panels = {}
        for name, title in metrics.items():
            panels[title] = {arm: curves.series(runs, name) for arm, runs in results.items()}
        disk.write(folder / "picture.svg", curves.picture(panels, has_legend=len(arms) > 1))
    else:
        warn("picture.svg needs matplotlib: pip install matplotlib")
    say(f"table.csv, picture.svg and report.html are in {folder}. Each run's own report has its samples.")
    return Comparison(folder, results)
