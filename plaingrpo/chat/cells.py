"""What tables do to names and to nested values, and how to undo it."""

import ast
import json
import re
from contextlib import suppress
from functools import lru_cache
from typing import Any

from plaingrpo import UserError
from plaingrpo.console import excerpt

# A string or the end of a dict, and then any space that stands where a comma should.
_ITEM = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|\})(\s+(?=['"{]))?""")


@lru_cache(maxsize=1024)  # each row repeats the same few names
def fold(name: str) -> str:
    """The spelling under which two keys or column names are the same."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def unpacked(value: Any) -> Any:
    """A list or a dict that a cell holds as text, in JSON or as pandas writes it. Other values stay."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        # NumPy puts no comma between items, and Python would join two such strings.
        with_commas = _ITEM.sub(lambda item: item[1] + "," if item[2] else item[1], value.strip())
        return ast.literal_eval(with_commas)
    return value


def list_in(cell: Any) -> list[Any]:
    """The list that a cell holds, perhaps as text. Any other value is a list of one."""
    value = unpacked(cell)
    if isinstance(value, list):
        return value
    if isinstance(value, str) and value.lstrip().startswith("["):
        raise UserError(f"{excerpt(value)} must be a list, in JSON or as pandas writes it")
    return [] if value in (None, "", {}) else [value]


def without_nulls(value: Any, but_for: tuple[str, ...] = ()) -> Any:
    """Parquet gives each dict in a column the keys of all the others, with null for a value."""
    if isinstance(value, list):
        return [without_nulls(item, but_for) for item in value]
    if not isinstance(value, dict):
        return value
    return {key: without_nulls(x, but_for) for key, x in value.items() if x is not None or key in but_for}
