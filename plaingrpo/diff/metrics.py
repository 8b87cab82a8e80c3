"""The logged numbers that are compared."""

import math
from typing import Any

from plaingrpo import Json
from plaingrpo.console import excerpt
from plaingrpo.diff.gap import Gap, relative, size_of

Records = dict[int, dict[str, float]]  # for each logged update, from 1; NaN stands for null

_LENGTH = "completions/mean_length"
_EPISODE_LENGTH = "episode length"  # in episodes we log the length of a turn, and TRL that of all its turns
# Each metric's stage, the floor of its scale, and whether it drifts.
# Others, such as `kl` and `entropy`, are left out: equal trainers average them in different ways.
METRICS = {
    _LENGTH: ("samples", 1.0, False),
    "reward": ("rewards", 0.01, False),
    "loss": ("loss", 0.1, True),  # its terms are about 1, and they nearly cancel
    "grad_norm": ("gradient norm", 0.01, True),
    "learning_rate": ("learning rate", 1e-9, False),
}


def number(value: Any, name: str) -> float:
    """Null is NaN. Some loggers write numbers as text."""
    try:
        return math.nan if value is None else float(str(value))
    except ValueError:
        raise ValueError(f"{name} must be a number, not {excerpt(repr(value))}") from None


def compared_metrics(row: Json) -> dict[str, float]:
    metrics = {name: number(row[name], name) for name in METRICS if name in row}
    if _LENGTH in metrics and "turns" in row:
        metrics[_EPISODE_LENGTH] = metrics[_LENGTH] * number(row["turns"], "turns")
    return metrics


def metric_gaps(first: Records, second: Records, updates: range) -> list[Gap]:
    """Both runs have a record at the last of these updates, and at no other of them in common.

    For several updates, some trainers log the mean and others the last value. Either passes.
    """
    gaps = []
    for name, (stage, least_scale, drifts) in METRICS.items():
        found = [
            Gap(stage, relative(a, b, least_scale), name, (a, b), drifts)
            for a in _readings(first, name, updates)
            for b in _readings(second, name, updates)
        ]
        if found:
            gaps.append(min(found, key=size_of))
    return gaps


def _readings(records: Records, name: str, updates: range) -> list[float]:
    """A metric's mean over these updates, and its last value. Empty if they do not hold it."""
    values = []
    previous = updates.start - 1
    for step in updates:
        if step in records:
            if name in records[step]:
                values += [records[step][name]] * (step - previous)  # once for each update that it stands for
            previous = step
    if not values:
        return []
    measured = [x for x in values if not math.isnan(x)] or values
    readings = [sum(measured) / len(measured), values[-1]]
    if name == _LENGTH:
        readings += _readings(records, _EPISODE_LENGTH, updates)
    return readings
