"""Compares saved weights, one tensor at a time."""

import math
import re
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from plaingrpo import UserError
from plaingrpo.diff.gap import Gap

# A tensor's name in our checkpoints, in transformers and in peft differs only by these.
_WRAPPING = re.compile(r"^((base_model|model|text_model|vision)\.)+|\.(base|base_layer|default|weight)\b")
_LEAST_MOVE = 1e-3  # of the weights' size: a smaller move would be mostly their own rounding


class Weights:
    """The tensors in some safetensors files, which are read only when they are asked for."""

    def __init__(self, files: list[Path], prefix: str = "") -> None:
        """Only tensors whose names start with `prefix` are weights."""
        self.stored: dict[str, tuple[Path, str]] = {}  # under each plain name: the file, and the name there
        for path in files:
            try:
                with safe_open(path, "pt") as file:
                    names = file.keys()
            except (OSError, SafetensorError) as error:
                raise UserError(f"cannot read the weights in {path}: {error}. Move it away.") from error
            for name in names:
                if name.startswith(prefix):
                    self.stored[_WRAPPING.sub("", name)] = (path, name)

    def read(self, plain_name: str) -> Tensor:
        path, name = self.stored[plain_name]
        with safe_open(path, "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor.double()


def weight_gap(first: Weights, second: Weights, updates: int, rate: float) -> Gap | None:
    """The mean gap of the weights, relative to how far they can have moved: by about `rate` in each update.

    The largest gap would mislead. Adam divides a gradient by its size, so where a gradient is nearly 0 it
    turns rounding into a whole step.
    """
    total_gap = 0.0
    total_size = 0.0
    elements = 0
    worst = Gap("weights", -1.0, "", (None, None))
    for plain_name, (_, name) in first.stored.items():
        if plain_name not in second.stored:
            continue
        a = first.read(plain_name)
        b = second.read(plain_name)
        if a.shape != b.shape:
            return Gap("weights", math.inf, f"the shape of {name}", (list(a.shape), list(b.shape)))
        gaps = (a - b).abs().nan_to_num(math.inf, math.inf)
        total_gap += float(gaps.sum())
        total_size += float(a.abs().nan_to_num(0, 0).sum())
        elements += a.numel()
        if a.numel() and gaps.max() > worst.size:
            index = tuple(int(n) for n in torch.unravel_index(gaps.argmax(), gaps.shape))
            values = (float(a[index]), float(b[index]))
            worst = Gap("weights", float(gaps[index]), f"{name}{list(index)}", values)
    if not elements:
        return None
    in_one_update = max(rate * elements, _LEAST_MOVE * total_size, math.ulp(0))
    return Gap("weights", total_gap / (updates * in_one_update), worst.element, worst.values, drifts=True)
