"""From a user's values to those that JSON has."""

import math
from collections.abc import Callable, Mapping
from typing import Any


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
