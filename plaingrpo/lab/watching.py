"""Which files a lab's run depends on: all that its process opens or imports, but for installed libraries.

Nothing is ever forgotten, since a later run in this process may use what an earlier one read.
"""

import glob
import os
import sys
import sysconfig
from pathlib import Path
from typing import Any

from plaingrpo.chat.source import file_digest

IN_A_WORKER = "PLAINGRPO_LAB_WORKER"  # an environment variable of the processes that make runs
_NOT_THE_USERS = (sysconfig.get_path("stdlib"), "/proc/", "/sys/", "/dev/")
_OF_LIBRARIES = {"site-packages", "dist-packages", "matplotlib", ".matplotlib"}  # the last two cache fonts

_read: dict[Path, str] = {}  # the state of each file when it was first opened
_listed: set[Path] = set()  # folders
_own: set[Path] = set()  # files and folders that are no input


def state_of(name: str) -> str:
    """A file's digest, or the files that match a pattern such as data/*.csv."""
    return file_digest(Path(name)) if os.path.isfile(name) else str(sorted(glob.glob(name)))


def inputs(own: list[Path]) -> dict[str, str]:
    """The state of each file that is still there, and of each glob that may have found it."""
    _own.update(own)
    for module in list(sys.modules.values()):  # Python may have opened only their bytecode
        _note(Path(str(getattr(module, "__file__", None))).absolute())
    found = {}
    for path, state in list(_read.items()):
        if path.is_file() and _own.isdisjoint([path, *path.parents]):
            found[str(path)] = state
            if path.parent in _listed:
                pattern = os.path.join(glob.escape(str(path.parent)), f"*{path.suffix}")
                found[pattern] = state_of(pattern)
    return found


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    """Python calls this before it opens a file, or lists a folder for a glob."""
    if event not in ("open", "os.scandir") or isinstance(arguments[0], int):
        return
    path = Path(os.fsdecode(arguments[0] or ".")).absolute()
    if event == "os.scandir":
        _listed.add(path)
    elif arguments[2] & (os.O_WRONLY | os.O_RDWR):
        _own.add(path)
    else:
        _note(path)


def _note(path: Path) -> None:
    is_installed = str(path).startswith(_NOT_THE_USERS) or not _OF_LIBRARIES.isdisjoint(path.parts)
    if path not in _read and not is_installed and path.suffix != ".pyc":
        _read[path] = ""  # taking its digest opens it again
        _read[path] = state_of(str(path))


if os.getenv(IN_A_WORKER):  # as early as can be, since the script may read data at its top level
    sys.addaudithook(_hear)
