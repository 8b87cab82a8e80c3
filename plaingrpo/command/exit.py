"""How a command ends: with one message and a status."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from plaingrpo import UserError, console

_BY_SIGNAL = 128  # a shell adds this to the number of the signal that ended a program
_SIGPIPE = 13  # which Windows does not define


@contextmanager
def exit_status() -> Iterator[None]:
    """Around a program: a user's mistake ends it with one message and status 2, and no traceback."""
    try:
        yield
    except UserError as error:
        _exit(2, f"error: {error}")
    except KeyboardInterrupt as stop:
        _exit(_BY_SIGNAL + getattr(stop, "signal", signal.SIGINT), str(stop) or "Interrupted.")
    except BrokenPipeError:  # the reader, such as `head`, has gone
        _exit(_BY_SIGNAL + _SIGPIPE, "")


def _exit(status: int, message: str) -> NoReturn:
    with suppress(OSError, UserError):
        if message:
            console.write(message, sys.stderr)
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:  # or Python would fail on it once more, as it exits
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    raise SystemExit(status)
