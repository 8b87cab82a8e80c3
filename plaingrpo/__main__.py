"""The installed command `plaingrpo`, which is also `python -m plaingrpo`."""

import runpy
import sys
from collections.abc import Sequence
from importlib.util import find_spec

from plaingrpo.command.exit import exit_status
from plaingrpo.command.parser import COMMANDS
from plaingrpo.command.training import read_flags
from plaingrpo.config import Config, config_of


def run_command(argv: Sequence[str] | None = None) -> None:
    """Train, unless the first word names one of the other commands."""
    words = sys.argv[1:] if argv is None else argv
    if words and words[0] in COMMANDS:
        _run_module(f"plaingrpo.{words[0]}", words[1:])
        return
    _train(read_flags(Config, argv))


def run_script(file: str) -> int:
    """What grpo.py, or a copy of it, hands over to when it has flags. Returns the exit status."""
    with exit_status():
        cfg = read_flags(config_of(file))
    # A process that a reward spawns would run the script again, whose neighbours need not be there.
    sys.modules["__main__"].__spec__ = find_spec("plaingrpo.__main__")
    _train(cfg)
    return 0


def _train(cfg: Config) -> None:
    with exit_status():
        from plaingrpo.grpo import main  # only now, so that --help does not wait for torch

        main(cfg)


def _run_module(module: str, arguments: Sequence[str]) -> None:
    """As `python -m MODULE ARGUMENTS`."""
    before = sys.argv
    sys.argv = [module, *arguments]
    try:
        with exit_status():
            runpy.run_module(module, run_name="__main__")
    finally:
        sys.argv = before


if __name__ == "__main__":
    run_command()
