"""A row of data, and the values inside it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from plaingrpo import UserError

MAX_NESTING = 64
TOO_DEEP = f"the row nests deeper than {MAX_NESTING} levels"
LARGEST = 1e150  # of a reward: the standard deviation must square it

Row = dict[str, Any]


class Solution(str):
    """A gold from a solution column: even without a marker, it may end in its answer."""


@contextmanager
def errors_at(place: object) -> Iterator[None]:
    """Put a place, such as a file or a line, in front of any UserError."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{place}: {error}") from error
    except UnicodeEncodeError as error:
        raise UserError(f"{place}: its text holds half of a surrogate pair") from error


def leaves(value: Any, room: int = MAX_NESTING) -> Iterator[Any]:
    """The texts, numbers and other plain values, however they are nested in lists and dicts."""
    if not isinstance(value, (dict, list)):
        yield value
        return
    if not room:
        raise UserError(TOO_DEEP)
    for member in value.values() if isinstance(value, dict) else value:
        yield from leaves(member, room - 1)
