"""How far apart two runs are in one quantity of one update."""

import math
from typing import NamedTuple

STAGES = ("prompts", "samples", "rewards", "advantages", "loss", "gradient norm", "learning rate", "weights")


class Gap(NamedTuple):
    stage: str
    size: float  # relative to the quantity's own scale; infinite where no rounding could explain it
    element: str = ""  # the worst one, in words
    values: tuple[object, object] = (None, None)  # of that element, in each run; None where a run lacks it
    drifts: bool = False  # it depends on the weights, so the rounding of earlier updates adds up in it


def size_of(gap: Gap) -> float:
    return gap.size


def relative(a: float, b: float, least_scale: float) -> float:
    """|a - b| as a share of the larger one. Near 0 that would magnify rounding, so the scale has a floor."""
    if a == b or (math.isnan(a) and math.isnan(b)):
        return 0.0
    if not math.isfinite(a - b):
        return math.inf
    return abs(a - b) / max(abs(a), abs(b), least_scale)
