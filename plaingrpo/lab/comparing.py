"""`compare`: the command that a lab's script becomes."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch

from plaingrpo import UserError
from plaingrpo.command.exit import exit_status
from plaingrpo.command.parser import Parser
from plaingrpo.console import say, warn
from plaingrpo.lab.runs import Results, Run, run_arms
from plaingrpo.lab.table import as_csv, as_text, table_of
from plaingrpo.report import curves
from plaingrpo.run_folder import disk

_SEEDS = range(20, 25)
_MOST_JOBS = 8  # by default; each loads its own torch


class Comparison(NamedTuple):
    """What `compare` returns, for an analysis of your own."""

    folder: Path  # of the table, the picture and the runs
    records: Results  # for each arm, what its run on each seed yielded


def compare(
    run: Run, arms: dict[str, dict[str, Any]], metrics: dict[str, str], jobs: int | None = None
) -> Comparison:
    """A lab's command: run each arm on each seed, and show `metrics` as a table, a CSV file and a picture.

    `run(**options)` returns what `train` yields. It gets an arm's options, with seed, output_dir and
    disable_tqdm. `metrics` gives the title for each name in the records. `jobs` is the default of --jobs.
    A finished run is skipped unless a file that it read has changed. Call this under a `__main__` guard.
    """
    with exit_status():
        flags = _read_flags(jobs)
        if not arms or not metrics:
            raise UserError("compare needs at least one arm and one metric")
        seeds = list(dict.fromkeys(flags["seeds"]))
        folder = Path(flags["output_dir"]).expanduser().absolute()
        with disk.writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        with disk.locked(folder):
            results = run_arms(run, arms, seeds, folder, flags["jobs"])

        table = table_of(results, list(metrics))
        disk.write(folder / "table.csv", as_csv(table, list(metrics.values())))
        say(f"Mean ± standard deviation over seeds {', '.join(map(str, seeds))}")
        say(as_text(table, list(metrics.values())))
        say(f"The table is {folder / 'table.csv'}.")
        if find_spec("matplotlib"):
            panels = {}
            for name, title in metrics.items():
                panels[title] = {arm: curves.series(runs, name) for arm, runs in results.items()}
            disk.write(folder / "picture.svg", curves.picture(panels, has_legend=len(arms) > 1))
            say(f"The picture is {folder / 'picture.svg'}.")
        else:
            warn("the picture needs matplotlib: pip install matplotlib")
        say(f"Each run has a report.html with its samples, in {folder}.")
        return Comparison(folder, results)


def _read_flags(jobs: int | None) -> dict[str, Any]:
    if jobs is None:
        has_gpu = torch.cuda.is_available() or torch.backends.mps.is_available()
        jobs = 1 if has_gpu else min(os.cpu_count() or 1, _MOST_JOBS)  # on a GPU, runs would share its memory
    folder = Path("runs", Path(sys.argv[0]).stem)
    parser = Parser(description=sys.modules["__main__"].__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=_SEEDS, help="default: 20 to 24")
    parser.add_argument("--jobs", type=int, default=jobs, help="runs at a time (default: %(default)s)")
    parser.add_argument("--output_dir", default=folder, help="holds all the runs (default: %(default)s)")
    flags = parser.flags()
    if flags["jobs"] < 1:
        raise UserError(f"--jobs must be at least 1, not {flags['jobs']}")
    return flags
