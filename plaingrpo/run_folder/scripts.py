"""The copies of the script that trained a run.

program.py began it. If it was resumed under another script after N updates, that one is program-N.py.
"""

import hashlib
from pathlib import Path

from plaingrpo.run_folder.disk import discard, write

_FIRST = "program.py"


def _later_copies(folder: Path) -> dict[int, Path]:
    """The program-N.py files by their N, in that order."""
    numbers = {path.stem.removeprefix("program-"): path for path in folder.glob("program-*.py")}
    return dict(sorted((int(number), path) for number, path in numbers.items() if number.isdecimal()))


def programs(folder: Path) -> list[Path]:
    """All the copies, oldest first. A run from format 1 has none."""
    return [path for path in (folder / _FIRST, *_later_copies(folder).values()) if path.is_file()]


def same_program(copy: Path, source: bytes) -> bool:
    """Line endings make no difference."""
    return copy.read_bytes().splitlines() == source.splitlines()


def program_digest(folder: Path) -> str | None:
    """Equal for runs that the same scripts trained, whatever their names. None if no copy was kept."""
    lines = []
    for path in programs(folder):
        lines += [path.name.encode(), *path.read_bytes().splitlines()]
    return hashlib.sha256(b"\n".join(lines)).hexdigest() if lines else None


def keep_program(folder: Path, source: bytes, step: int | None) -> None:
    """Keep the script that trains the run from update `step` on, or with None from its very start."""
    for start, path in _later_copies(folder).items():
        if step is None or start >= step:  # what it trained is about to be trained again
            discard(path)
    copies = programs(folder)
    if step is None:
        write(folder / _FIRST, source)
    elif not copies or not same_program(copies[-1], source):
        write(folder / f"program-{step}.py", source)
