"""The installed command `plaingrpo`, which is also `python -m plaingrpo`.

The package is imported only inside the functions, so that Ctrl-C is taken care of while it loads.
"""

import os
import runpy
import signal
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

_BY_CTRL_C = 130  # the status that a shell gives a program which SIGINT has ended


def run_command(argv: Sequence[str] | None = None) -> None:
    """Train, unless the first word names one of the other commands."""
    words = sys.argv[1:] if argv is None else argv
    with _without_tracebacks():
        from plaingrpo.command.parser import COMMANDS
        from plaingrpo.command.training import read_flags
        from plaingrpo.config import Config

        if words and words[0] in COMMANDS:
            _run_module(f"plaingrpo.{words[0]}", words[1:])
        else:
            _train(read_flags(Config, argv))


def run_script(file: str) -> int:
    """What grpo.py, or a copy of it, hands over to when it has flags. Returns the exit status."""
    with _without_tracebacks():
        from plaingrpo.command.training import read_flags
        from plaingrpo.config import config_of

        cfg = read_flags(config_of(file))
        # A process that a reward spawns would run the script again, whose neighbours need not be there.
        sys.modules["__main__"].__spec__ = find_spec("plaingrpo.__main__")
        _train(cfg)
    return 0


@contextmanager
def _without_tracebacks() -> Iterator[None]:
    before = signal.signal(signal.SIGINT, _on_ctrl_c)
    try:
        from plaingrpo.command.exit import exit_status

        with exit_status():
            yield
    finally:
        signal.signal(signal.SIGINT, before)


def _on_ctrl_c(_number: int, frame: Any) -> None:
    """A library that is being imported may swallow an exception, or crash on it. So then we exit at once."""
    if any("importlib._bootstrap" in caller.f_code.co_filename for caller, _ in traceback.walk_stack(frame)):
        os.write(2, b"Interrupted.\n")
        os._exit(_BY_CTRL_C)
    raise KeyboardInterrupt


def _train(cfg: Any) -> None:
    from plaingrpo.grpo import main  # only now, so that --help does not wait for torch

    main(cfg)


def _run_module(module: str, arguments: Sequence[str]) -> None:
    """Do what `python -m MODULE ARGUMENTS` does."""
    before = sys.argv
    sys.argv = [module, *arguments]
    try:
        runpy.run_module(module, run_name="__main__")
    finally:
        sys.argv = before


if __name__ == "__main__":
    run_command()
