"""Everything that reaches the terminal goes through here, so that no text can act on it."""

import os
import re
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from tqdm import tqdm

from plaingrpo import UserError

# C0 and C1 controls, line and paragraph separators, direction overrides and lone surrogates.
_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_GAP = " ... "


class Interrupted(KeyboardInterrupt):
    """A run was stopped by a signal."""

    def __init__(self, number: int) -> None:
        super().__init__(f"Stopped by {signal.Signals(number).name}.")
        self.signal = number

    def _render_traceback_(self) -> list[str]:
        """A notebook shows these lines in place of a traceback."""
        return [str(self)]


def escape(text: str) -> str:
    """Control characters written out as escapes. Newlines stay."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def fold_repeats(text: str) -> str:
    """An image's many placeholder tokens, as one with a count."""
    return re.sub(r"(?:<image>){2,}", lambda run: f"<image>×{len(run[0]) // len('<image>')}", text)


def shorten(text: str, width: int) -> str:
    """The text, with its middle left out if it has more than `width` characters."""
    if len(text) <= width:
        return text
    half = (width - len(_GAP)) // 2
    return text[:half] + _GAP + text[len(text) - half :]


def excerpt(text: str, width: int = 80) -> str:
    """The text on one short line. For a value, pass its `repr`."""
    return shorten(escape(fold_repeats(text)).replace("\n", "\\n"), width)


def count(n: int, noun: str) -> str:
    """Such as "1 row" or "2,000 batches"."""
    if n != 1:
        noun += "es" if noun.endswith(("ch", "ss")) else "s"
    return f"{n:,} {noun}"


def write(text: str, stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"
    printable = escape(text).encode(encoding, "backslashreplace").decode(encoding)
    try:
        tqdm.write(printable, file=stream)  # above the progress bar
        stream.flush()
    except BrokenPipeError:
        raise
    except OSError as error:
        name = getattr(stream, "name", "the terminal")
        raise UserError(f"cannot print to {name}: {error.strerror}") from error


def say(text: str) -> None:
    """Print, on the first rank only."""
    if os.environ.get("RANK", "0") == "0":
        write(text, sys.stdout)


def warn(text: str) -> None:
    say(f"Note: {text}")


@contextmanager
def users_code(what: str) -> Iterator[None]:
    """Turn an exception in the user's own function into one message that says where it happened."""
    try:
        yield
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # also sys.exit and a cancelled coroutine
        raise UserError(
            f"{what} raised {type(error).__name__}: {message_of(error)}{_place(error)}"
        ) from error


def message_of(error: BaseException) -> str:
    """str(error), which is the user's code too, and may itself raise."""
    try:
        return str(error)
    except Exception:
        return "(its message cannot be shown)"


def _place(error: BaseException) -> str:
    """The last line of the user's own code that ran, or else the last of Python's library."""
    package = os.path.dirname(__file__)
    library = os.path.dirname(os.__file__)
    frames = traceback.extract_tb(error.__traceback__)
    not_ours = [frame for frame in frames if not frame.filename.startswith((package, "<frozen"))]
    theirs = [frame for frame in not_ours if not frame.filename.startswith(library)] or not_ours
    if not theirs:
        return ""
    return f" ({theirs[-1].filename}, line {theirs[-1].lineno})"
