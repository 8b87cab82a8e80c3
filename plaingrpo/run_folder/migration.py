"""Brings a stored config.json into the shape that its readers expect."""

import re
from typing import Any

_ARGUMENT = re.compile(r"(\w+)=(\[.*?\]|[^,]+)")


def migrated(config: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `train` may be absent, or be text such as ", model=model, reward=[a, b]"."""
    inputs = config["inputs"]
    arguments = inputs.get("arguments") or ""
    if isinstance(arguments, str):
        inputs["arguments"] = dict(_ARGUMENT.findall(arguments))
    return config
