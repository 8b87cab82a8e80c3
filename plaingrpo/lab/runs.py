"""Runs each arm on each seed, in processes of their own, and skips the runs that have finished before.

A run's folder is named after the arm, a digest of its options and of the script, and the seed. It also holds
a digest of each file that the run read or imported. So a new seed or arm costs only its own runs, and the
results of other code or data are never taken for ours.
"""

import ast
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

from plaingrpo import UserError, __version__
from plaingrpo.console import count, say
from plaingrpo.lab.watching import IN_A_WORKER, state_of, watcher
from plaingrpo.report.curves import Records
from plaingrpo.run_folder import disk

Options = dict[str, Any]
Run = Callable[..., Iterable[dict[str, Any]]]
Results = dict[str, list[Records]]  # for each arm, what its run on each seed yielded

_YIELDED = "records.json"  # written last, so it also says that the run has finished
_READ = "files-read.json"


def run_arms(run: Run, arms: dict[str, Options], seeds: list[int], folder: Path, jobs: int) -> Results:
    """Make the runs that `folder` lacks, `jobs` at a time, and read them all."""
    script = _script(arms)
    folders: dict[str, list[Path]] = {}
    waiting: list[Options] = []
    digest = cache(state_of)
    for arm, options in arms.items():
        name = _name(run, arm, options, script)
        folders[arm] = [folder / f"{name}-seed{seed}" for seed in seeds]
        for seed, path in zip(seeds, folders[arm], strict=True):
            why = _why_not_reusable(path, digest)
            if why:
                _move_aside(path, why)
                waiting.append(options | {"seed": seed, "output_dir": str(path), "disable_tqdm": True})

    skipped = len(arms) * len(seeds) - len(waiting)
    if skipped:
        say(f"Skipping {count(skipped, 'finished run')}.")
    if waiting:
        _run_all(run, waiting, jobs)
    digest.cache_clear()
    for path in chain(*folders.values()):
        why = _why_not_reusable(path, digest)
        if why:
            raise UserError(f"{why} while the runs were being made. Run this again.")
    return {arm: [_read(path / _YIELDED) for path in paths] for arm, paths in folders.items()}


def _why_not_reusable(path: Path, digest: Callable[[str], str]) -> str | None:
    if not (path / _YIELDED).exists():
        return "it was cut short"
    for file, then in _read(path / _READ).items():
        if digest(file) != then:
            return f"{file} has changed"
    return None


def _move_aside(path: Path, why: str) -> None:
    """Such a run starts afresh, since `run` may have state of its own. Its files are kept."""
    if path.exists():
        with disk.writing(path):
            unfinished = path.with_name("unfinished")
            unfinished.mkdir(exist_ok=True)
            path.rename(unfinished / f"{path.name}-{time.time_ns()}")
        say(f"{path.name} starts afresh, since {why}. Its files are now in {unfinished}.")


def _run_all(run: Run, waiting: list[Options], jobs: int) -> None:
    os.environ[IN_A_WORKER] = "1"
    try:
        with ProcessPoolExecutor(min(jobs, len(waiting)), get_context("spawn")) as pool:
            finishing = pool.map(partial(_run_one, run), waiting)
            list(tqdm(finishing, "runs", len(waiting), leave=False))
    except BrokenProcessPool as error:
        raise UserError(
            "a run's process has died. If memory ran out, lower --jobs. Finished runs are kept."
        ) from error
    finally:
        del os.environ[IN_A_WORKER]


def _run_one(run: Run, options: Options) -> None:
    torch.set_num_threads(1)  # so that the number of jobs changes no result
    path = Path(options["output_dir"])
    with redirect_stdout(io.StringIO()):
        records = list(run(**options))
    inputs = watcher().inputs(own=[path, _script_file()])  # the script's digest is in the folder's name
    disk.write(path / _READ, json.dumps(inputs).encode())
    disk.write(path / _YIELDED, json.dumps(records, default=str).encode())


def _read(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{file} is damaged. Delete its folder, and that run is made again.") from error


# ---------------------------------------------------------------------------- what made a run


def _name(run: Run, arm: str, options: Options, script: list[str]) -> str:
    try:
        made_by = pickle.dumps((run, arm, options, script, __version__))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise UserError(
            f"the arm {arm!r} cannot be sent to another process: {error}. Define `run`, and any function "
            "among the options, with `def` at the top level of the script."
        ) from error
    words = re.findall(r"[\w.]+", arm, re.ASCII)
    readable = "-".join(words)[:40].strip(".-") or "arm"
    return f"{readable}-{hashlib.sha256(made_by).hexdigest()[:8]}"


def _script_file() -> Path:
    return Path(getattr(sys.modules["__main__"], "__file__", "typed at a prompt")).absolute()


def _script(arms: dict[str, Options]) -> list[str]:
    """Its statements, but for two that no run reads: the arms' assignment, and the `__main__` block."""
    names = [name for name, value in vars(sys.modules["__main__"]).items() if value is arms]
    file = _script_file()
    kept = []
    for statement in ast.parse(file.read_bytes() if file.is_file() else "").body:
        text = ast.unparse(statement)
        sets_arms = any(re.match(rf"{name}( \|?=|:|\[)", text) for name in names)
        if not sets_arms and not text.startswith("if __name__ == '__main__':"):
            kept.append(text)
    return kept
