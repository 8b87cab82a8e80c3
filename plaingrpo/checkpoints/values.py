"""Python values with tensors inside, as JSON and a table of named tensors. Reading those runs no code.

{7: (0.5, tensor)}   is packed as   {"dict": [[7, {"tuple": [0.5, {"tensor": "x.0.1", "is_cpu": true}]}]]}
"""

from collections import Counter
from collections.abc import Callable
from types import NoneType
from typing import Any

import torch
from torch import Tensor

from plaingrpo import Tensors, UserError
from plaingrpo.checkpoints.tensor_files import check_storable

_CONTAINERS: dict[str, Callable[[Any], Any]] = {
    "tuple": tuple,
    "set": set,
    "dict": dict,
    "Counter": lambda pairs: Counter(dict(pairs)),
}


def pack(value: Any, name: str, tensors: Tensors) -> Any:
    """The value as JSON. Its tensors go into `tensors`, under names that begin with `name`."""
    kind = type(value)  # a subclass would come back as its base, so only these very types will do
    if kind in (NoneType, bool, int, float, str):
        return value
    if isinstance(value, Tensor):
        check_storable(value)
        tensors[name] = value
        return {"tensor": name, "is_cpu": value.is_cpu, "is_trained": value.is_leaf and value.requires_grad}
    if kind is list:
        return [pack(x, f"{name}.{n}", tensors) for n, x in enumerate(value)]
    if kind in (tuple, set):
        items = sorted(value, key=repr) if kind is set else list(value)
        return {kind.__name__: pack(items, name, tensors)}
    if kind in (dict, Counter):  # as pairs, since JSON would turn the key 7 into "7"
        pairs = []
        for n, (key, x) in enumerate(value.items()):
            pairs.append([pack(key, f"{name}.key{n}", tensors), pack(x, f"{name}.{n}", tensors)])
        return {kind.__name__: pairs}
    raise UserError(
        f"a checkpoint cannot hold a value of type {kind.__name__}. Use numbers, text, None, lists, "
        "tuples, sets, dicts, Counters and torch tensors."
    )


def unpack(packed: Any, read: Callable[[str], Tensor], device: torch.device) -> Any:
    """The value that was packed. `read` gives a tensor by name; one from an accelerator goes to `device`."""
    if isinstance(packed, list):
        return [unpack(x, read, device) for x in packed]
    if not isinstance(packed, dict):
        return packed
    if "tensor" not in packed:
        [(kind, items)] = packed.items()
        return _CONTAINERS[kind](unpack(items, read, device))
    tensor = read(packed["tensor"])
    tensor = tensor if packed["is_cpu"] else tensor.to(device)
    return tensor.requires_grad_(packed.get("is_trained", False))
