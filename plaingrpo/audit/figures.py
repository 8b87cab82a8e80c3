"""People choose round constants, and chance does not. These tell the two apart, and measure a difference."""

import math

from torch import Tensor

MOST_DIGITS = 3  # of a constant that we call round


def digits(x: float) -> int:
    """How many of its first six digits a number needs: 1 for 0.04, and 3 for 0.272."""
    mantissa, _, _ = f"{abs(x):.5e}".partition("e")
    return len(mantissa.replace(".", "").rstrip("0"))


def decimals(x: float, most_digits: int = MOST_DIGITS) -> list[float]:
    """The round numbers next to x, the shortest first. For 0.274: 0.3, 0.2, 0.27, 0.28, 0.274."""
    if not 1e-15 < abs(x) < 1e15:
        return []
    first_place = math.floor(math.log10(abs(x)))
    found = []
    for place in range(first_place, first_place - most_digits, -1):
        unit = 10.0**place
        neighbours = [math.floor(x / unit) * unit, math.ceil(x / unit) * unit]
        neighbours.sort(key=lambda y: abs(y - x))
        found += [float(f"{y:.{most_digits}g}") for y in neighbours]  # 0.3, not 0.30000000000000004
    return list(dict.fromkeys(found))


def chance_of_rounding(x: float, rounded: float) -> float:
    """How likely a random number is to lie this near to one with so few digits."""
    last_place = math.floor(math.log10(rounded)) + 1 - digits(rounded)
    return abs(x - rounded) / 10.0**last_place


def whole_factor(factor: float) -> float:
    """The nearest whole number, or one over a whole number."""
    if abs(factor) < 1e-9:
        return 0.0
    if abs(factor) >= 1:
        return float(round(factor))
    return 1 / round(1 / factor)


def share(change: Tensor, result: Tensor) -> float:
    """The size of a change, as a share of the result before or after it, whichever is larger."""
    larger = result.norm().maximum((result + change).norm())
    return float((change.norm() / larger).nan_to_num(1.0))
