"""Compares saved weights, one tensor at a time."""

import math
import re
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from plaingrpo import UserError
from plaingrpo.diff.gap import Gap, size_of

Weights = dict[str, tuple[Path, str]]  # under each tensor's plain name: its file, and its name there

# A tensor's name in our checkpoints, in transformers and in peft differs only by these.
_WRAPPING = re.compile(r"^((base_model|model|text_model|vision)\.)+|\.(base|base_layer|default|weight)\b")


def weights_in(*folders: Path) -> Weights:
    weights: Weights = {}
    for path in [path for folder in folders for path in sorted(folder.glob("*.safetensors"))]:
        # Our checkpoints also hold the optimizer's state, and more.
        prefix = "model." if path.with_name("state.json").exists() else ""
        try:
            with safe_open(path, "pt") as file:
                names = file.keys()
        except (OSError, SafetensorError) as error:
            raise UserError(f"cannot read the weights in {path}: {error}. Move it away.") from error
        weights |= {_WRAPPING.sub("", name): (path, name) for name in names if name.startswith(prefix)}
    return weights


def _read(path: Path, name: str) -> Tensor:
    with safe_open(path, "pt") as file:
        return file.get_tensor(name).double()


def refuse_missing(needed: Weights, other: Weights) -> None:
    """`other` must have all the tensors of a folder. With LoRA, either final/ or adapter/ will do."""
    folders = {path.parent for key, (path, _) in needed.items() if key in other}
    for key, (path, name) in needed.items():
        if key not in other and (path.parent in folders or not folders):
            raise UserError(
                f"the weights cannot be compared: {path} has {name}, and the other run has not. "
                "Save every tensor under its name in transformers or peft, or save none."
            )


def weight_gap(first: Weights, second: Weights, start: Weights, reach: float, rounding: float) -> Gap:
    """The mean gap of the weights, as a share of how far they have moved from `start`.

    The updates can have moved a weight by `reach`, which stands in where the start is unknown or is further
    away, as it is after a warm-up. Storing a weight can have changed it by the share `rounding`.
    The largest gap would mislead, since Adam turns the rounding of a gradient near 0 into a whole step.
    """
    apart = 0.0
    moved = math.ulp(0)
    worst = []
    for key in sorted(first.keys() & second.keys()):
        _, name = first[key]
        a = _read(*first[key])
        b = _read(*second[key])
        if a.shape != b.shape:
            return Gap("weights", math.inf, f"the shape of {name}", (list(a.shape), list(b.shape)))
        gaps = ((a - b).abs() - rounding * a.abs()).clamp(min=0).nan_to_num(math.inf, math.inf)
        apart += float(gaps.sum())

        move = reach * a.numel()
        before = _read(*start[key]) if key in start else None
        if before is not None and before.shape == a.shape:
            move = min(move, float(torch.maximum((a - before).abs(), (b - before).abs()).sum()))
        moved += move
        if gaps.any():
            index = tuple(map(int, torch.unravel_index(gaps.argmax(), gaps.shape)))
            values = (float(a[index]), float(b[index]))
            worst.append(Gap("weights", float(gaps[index]), f"{name}{list(index)}", values, drifts=True))
    if not worst:
        return Gap("weights", 0.0, drifts=True)
    if not math.isfinite(moved):
        raise UserError(
            "the weights are not equal, and nothing says how far they have moved: "
            "log learning_rate, or save the starting weights in checkpoint-0/"
        )
    return max(worst, key=size_of)._replace(size=apart / moved)
