"""The run folder on disk. Whatever is written here is either whole or absent, wherever a crash falls."""

import errno
import json
import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import accumulate
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from plaingrpo import Json, UserError

LOGS = ("metrics.jsonl", "rollouts.jsonl", "updates.jsonl")
_OURS = (*LOGS, "config.json", "tokenizer.json", "report.html", "program.py", "final", "adapter", "base")
_UNFINISHED = ".unfinished"
_CHECKPOINT = re.compile(r"checkpoint-(?P<in_warm_up>warm-up-)?(?P<step>\d+)")


# ---------------------------------------------------------------------------- writing and removing


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write into one message."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(
            f"cannot write {path}: {cause}. Make room, or fix the permissions. "
            "What was saved before is untouched."
        ) from error


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yields a path at which to write a file or a folder. It becomes `path` only once it is whole."""
    draft = path.with_name(f".{path.name}.{os.getpid()}{_UNFINISHED}")
    with writing(path):
        try:
            yield draft
            for written in [*draft.rglob("*"), draft]:
                _flush(written)
            if path.is_dir():
                discard(path)
            draft.replace(path)
            _flush(path.parent)
        finally:
            with suppress(OSError):
                _remove(draft)


def write(path: Path, content: bytes) -> None:
    with atomically(path) as draft:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(content)


def discard(path: Path) -> None:
    """Remove a file or a folder. It is renamed first, so that no half of it is taken for the whole."""
    if path.exists():
        renamed = path.rename(path.with_name(f".old-{path.name}{_UNFINISHED}"))
        _remove(renamed)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _flush(path: Path) -> None:
    if sys.platform != "win32":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems cannot sync a folder
                raise
        finally:
            os.close(descriptor)


# ---------------------------------------------------------------------------- the folder


def claim(start: Path, output_dir: str | None, label: str, resume: bool) -> Path:
    """The folder for this run, as seen from the directory `start`. Another run's is refused."""
    folder = start / Path(output_dir or f"runs/{label}-{datetime.now():%Y%m%d-%H%M%S-%f}").expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        taken = [name for name in _OURS if (folder / name).exists()]
        taken += [path.name for path in checkpoints(folder)]
    except OSError as error:
        raise UserError(f"cannot make the run folder {error.filename}: {error.strerror}") from error
    if taken and not resume:
        raise UserError(
            f"{folder} already holds a run ({taken[0]}): add --resume (in Python, resume=True), "
            "or change --output_dir."
        )
    return folder


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """One process at a time writes a run. The system frees the lock however that process ends."""
    lock = FileLock(folder / ".lock", blocking=False, thread_local=False)
    with writing(folder):
        try:
            lock.acquire()
        except Timeout:
            cause = f"another process is still writing the run in {folder}"
            raise UserError(
                f"{cause}. If it is a `train` generator in this one, close() it. If there is none, this file "
                "system has no locks: delete the folder's .lock."
            ) from None
    try:
        yield
    finally:
        lock.release()


def checkpoints(folder: Path) -> list[Path]:
    """Oldest first: any checkpoint-warm-up-N, from inside the warm-up, and then each checkpoint-N."""
    order = {}
    for path in folder.glob("checkpoint-*"):
        match = _CHECKPOINT.fullmatch(path.name)
        if match:
            order[path] = (not match["in_warm_up"], int(match["step"]))
    return sorted(order, key=lambda path: order[path])


# ---------------------------------------------------------------------------- the logs


def append(path: Path, records: Iterable[Json]) -> None:
    text = "".join(json.dumps(record, allow_nan=False) + "\n" for record in records)
    with writing(path), path.open("ab") as file:
        file.write(text.encode())


def log_sizes(folder: Path) -> dict[str, int]:
    """The size in bytes of each log that exists."""
    with writing(folder):
        return {name: (folder / name).stat().st_size for name in LOGS if (folder / name).exists()}


def flush_logs(folder: Path) -> None:
    for name in log_sizes(folder):
        with writing(folder / name):
            _flush(folder / name)


def rewind(folder: Path, sizes: dict[str, int]) -> None:
    """Cut the logs back to where a checkpoint saw them, and clear away what a crash left half written."""
    for name in LOGS:
        with writing(folder / name), (folder / name).open("a+b") as file:
            size = sizes.get(name, 0)
            file.seek(max(size - 1, 0))
            if size and file.read(1) != b"\n":  # some of it is lost, so keep the whole lines that are left
                file.seek(0)
                ends = accumulate(len(line) for line in file if line.endswith(b"\n"))
                size = max((end for end in ends if end <= size), default=0)
            file.truncate(size)
    for path in folder.glob(f".*{_UNFINISHED}"):
        _remove(path)
