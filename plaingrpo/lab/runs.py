"""Runs each arm on each seed. A script's runs have processes of their own, and are skipped once finished.

A run's folder is named after the arm, a digest of its options and of the script, and the seed. It also holds
a digest of each file that the run read or imported. So a new seed costs only its own runs, and the
results of other code or data are never taken for ours.

No other process can import a function from a notebook's cell, and no file says what it depends on. So those
runs are made in this process, and in new folders every time.
"""

import hashlib
import io
import json
import os
import pickle
import re
import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import redirect_stdout
from functools import cache, partial
from itertools import chain
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from plaingrpo import Json, UserError, Values, __version__
from plaingrpo.console import count, say
from plaingrpo.lab import watching
from plaingrpo.report.curves import Records
from plaingrpo.run_folder import disk

Run = Callable[..., Iterable[Json]]
Folders = dict[str, list[Path]]  # for each arm, that of its run on each seed

_OUTCOME = "outcome.json"  # written last, so it also says that the run has finished


def script_file() -> Path | None:
    """The script that is running. There is none in a notebook, or at Python's prompt."""
    file = Path(getattr(sys.modules["__main__"], "__file__", "")).absolute()
    return file if file.is_file() else None


def run_arms(run: Run, arms: dict[str, Values], seeds: list[int], folder: Path, jobs: int) -> Folders:
    """Make the runs that `folder` lacks, `jobs` at a time."""
    script = script_file()
    folders = {}
    waiting = []
    state_of = cache(watching.state_of)
    for arm, options in arms.items():
        made_by = (run, arm, options, script.read_bytes()) if script else (arm, time.time_ns())
        name = _name(arm, made_by)
        folders[arm] = [folder / f"{name}-seed{seed}" for seed in seeds]
        for seed, path in zip(seeds, folders[arm], strict=True):
            why = _why_not_reusable(path, state_of)
            if why:
                _move_aside(path, why)
                waiting.append(options | {"seed": seed, "output_dir": str(path), "disable_tqdm": True})

    skipped = len(arms) * len(seeds) - len(waiting)
    if skipped:
        say(f"Skipping {count(skipped, 'finished run')}.")
    if script:
        _run_in_processes(partial(_run_one, run, script), waiting, jobs)
    else:
        for number, options in enumerate(waiting, 1):
            say(f"Run {number} of {len(waiting)}")
            _run_one(run, None, options)
    state_of.cache_clear()
    for path in chain(*folders.values()):
        why = _why_not_reusable(path, state_of)
        if why:
            raise UserError(f"{why} while the runs were being made. Run this again.")
    return folders


def _why_not_reusable(path: Path, state_of: Callable[[str], str]) -> str | None:
    if not (path / _OUTCOME).exists():
        return "it was cut short"
    for file, then in _read(path)["inputs"].items():
        if state_of(file) != then:
            return f"{file} has changed"
    return None


def _move_aside(path: Path, why: str) -> None:
    """Such a run starts afresh, since `run` may have state of its own. Its files are kept."""
    if path.exists():
        with disk.writing(path):
            os.renames(path, path.parent / "unfinished" / f"{path.name}-{time.time_ns()}")
        say(f"{path.name} starts afresh, since {why}. Its files are now in unfinished/.")


def _run_in_processes(run_one: Callable[[Values], None], waiting: list[Values], jobs: int) -> None:
    """Each has one thread, so that the number of jobs changes no result."""
    os.environ[watching.IN_A_WORKER] = "1"
    try:
        with ProcessPoolExecutor(jobs, get_context("spawn"), torch.set_num_threads, (1,)) as pool:
            list(tqdm(pool.map(run_one, waiting), "runs", len(waiting), leave=False))
    except BrokenProcessPool as error:
        raise UserError(
            "a run's process has died. If memory ran out, lower --jobs. Finished runs are kept."
        ) from error
    finally:
        del os.environ[watching.IN_A_WORKER]


def _run_one(run: Run, script: Path | None, options: Values) -> None:
    path = Path(options["output_dir"])
    with redirect_stdout(io.StringIO()) as printed:
        records = list(run(**options))
    inputs = watching.inputs(own=[path, script]) if script else {}  # The folder's name covers the script.
    outcome = {"records": records, "printed": printed.getvalue(), "inputs": inputs}
    disk.write(path / _OUTCOME, json.dumps(outcome, default=str).encode())


# ---------------------------------------------------------------------------- what a run gave


def records_of(path: Path) -> Records:
    return _read(path)["records"]


def notes_of(folders: Folders) -> list[str]:
    """The notes that the runs printed, each once for its arm."""
    notes = []
    for arm, paths in folders.items():
        printed = "".join(_read(path)["printed"] for path in paths)
        notes += [f"in {arm}, {note}" for note in dict.fromkeys(re.findall("(?m)^Note: (.*)", printed))]
    return notes


def _read(path: Path) -> Any:
    try:
        return json.loads((path / _OUTCOME).read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"the run in {path} is damaged. Delete that folder, and it is made again.") from error


# ---------------------------------------------------------------------------- what made a run


def _name(arm: str, made_by: object) -> str:
    try:
        digest = hashlib.sha256(pickle.dumps((made_by, __version__))).hexdigest()
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise UserError(
            f"the arm {arm!r} cannot be sent to another process: {error}. Define `run`, and any function "
            "among the options, with `def` at the top level of the script."
        ) from error
    words = re.findall(r"[\w.]+", arm, re.ASCII)
    readable = "-".join(words)[:40].strip(".-") or "arm"
    return f"{readable}-{digest[:8]}"
