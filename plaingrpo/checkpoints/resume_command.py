"""The command, or the line of Python, that continues a run."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

from plaingrpo.command.training import started_as
from plaingrpo.config import Config
from plaingrpo.console import is_interactive


def how_to_continue(folder: Path, config: type, arguments: dict[str, str]) -> str:
    """`arguments` are those that `train` got beside its config, each written as Python."""
    words = started_as
    if not words:  # `train` was called from Python
        if arguments or config is not Config or is_interactive():  # no command could supply the first two
            return f"Continue in Python, with the same arguments:\n  {python_line(folder, config, arguments)}"
        words = ["-m", "plaingrpo"]
    launcher = _torchrun()
    others = ", and on the other nodes with their --node-rank" if "--node-rank=0" in launcher else ""
    line = python_command([*launcher, *words, "--resume", "--output_dir", str(folder)])
    return f"Continue with this{others}:\n  {line}"


def _torchrun() -> list[str]:
    """The words that start the ranks as they are now. A single process needs none."""
    world = int(os.getenv("WORLD_SIZE", "1"))
    if world == 1:
        return []
    here = int(os.getenv("LOCAL_WORLD_SIZE", world))
    words = ["-m", "torch.distributed.run", f"--nproc-per-node={here}"]
    words += [f"--master-addr={os.environ['MASTER_ADDR']}", f"--master-port={os.environ['MASTER_PORT']}"]
    if here < world:
        words += [f"--nnodes={world // here}", "--node-rank=0"]
    return words


def python_command(words: list[str]) -> str:
    """The command that runs Python with these words, quoted for the user's shell."""
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    return join([sys.executable, *words])


def python_line(folder: Path, config: type, arguments: dict[str, str]) -> str:
    keywords = "".join(f", {name}={value}" for name, value in arguments.items())
    return f"list(train({config.__name__}(resume=True, output_dir={str(folder)!r}){keywords}))"
