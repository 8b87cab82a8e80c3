"""How to continue a run, in words."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

from plaingrpo.command.training import started_as


def how_to_continue(folder: Path) -> str:
    if not started_as:  # `train` was called from Python
        return f"Continue with the same call, and Config(resume=True, output_dir={str(folder)!r})."
    flags = ["--resume", "--output_dir", str(folder)]
    if os.getenv("WORLD_SIZE", "1") != "1":
        return f"Continue with the same torchrun command, and {shlex.join(flags)}"
    return f"Continue with this:\n  {python_command([*started_as, *flags])}"


def python_command(words: list[str]) -> str:
    """The command that runs Python with these words, quoted for the user's shell."""
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    return join([sys.executable, *words])
