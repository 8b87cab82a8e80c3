"""From a user's bytes and values to the text and the values that JSON has."""

import json
import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from plaingrpo import Json, UserError
from plaingrpo.console import excerpt


def as_json(value: Any, otherwise: Callable[[Any], Any] | None = None) -> Any:
    """A copy in which arrays, tensors and tuples are lists, and mappings are dicts.

    What JSON cannot hold (NaN, an infinity, any other object) becomes `otherwise(it)`, and keys become text.
    Without `otherwise`, those stay as they are.
    """
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key) if otherwise else key: as_json(x, otherwise) for key, x in value.items()}
    if isinstance(value, (list, tuple)):
        return [as_json(x, otherwise) for x in value]
    is_number = isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
    if is_number or isinstance(value, str) or value is None or otherwise is None:
        return value
    return otherwise(value)


def finite(value: Any) -> Any:
    """As we write numbers: NaN and the infinities are null."""
    return as_json(value, lambda _: None)


def as_dict(pairs: list[tuple[str, Any]]) -> Json:
    """As `dict`, but a key may stand only once."""
    found = dict(pairs)
    if len(found) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise UserError(f"the name {excerpt(repr(key))} appears twice")
    return found


def decoded(raw: bytes) -> str:
    try:
        return raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = len(raw[: error.start + 1].splitlines())
        raise UserError(
            f"line {line}: this is not UTF-8, and its bytes do not say which code page it is. Save the file "
            'as UTF-8; Excel calls that "CSV UTF-8".'
        ) from error
