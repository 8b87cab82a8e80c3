"""The logged numbers that are compared, and how to read them from another trainer's metrics.jsonl."""

import math
from pathlib import Path
from typing import Any, NamedTuple

from plaingrpo import UserError
from plaingrpo.console import excerpt
from plaingrpo.data.files import read_rows
from plaingrpo.diff.gap import Gap, relative

Records = dict[int, dict[str, float]]  # for each logged update, from 1; NaN stands for null


class Metric(NamedTuple):
    stage: str
    least_scale: float
    drifts: bool


_LENGTH = "completions/mean_length"
_EPISODE_LENGTH = "episode length"  # in episodes we log the length of a turn, and TRL that of all its turns

# Others, such as `kl` and `entropy`, are left out: equal trainers average them in different ways.
METRICS = {
    _LENGTH: Metric("samples", 1.0, drifts=False),
    "reward": Metric("rewards", 0.01, drifts=False),
    "loss": Metric("loss", 0.1, drifts=True),  # its terms are about 1, and they nearly cancel
    "grad_norm": Metric("gradient norm", 0.01, drifts=True),
    "learning_rate": Metric("learning rate", 1e-9, drifts=False),
}


def metric_gaps(first: Records, second: Records, updates: range) -> list[Gap]:
    """Both runs have a record at the last of these updates, and at no other of them in common.

    For several updates, some trainers log the mean and others the last value. Either passes.
    """
    gaps = []
    for name, metric in METRICS.items():
        found = []
        for a in _readings(first, name, updates):
            for b in _readings(second, name, updates):
                size = relative(a, b, metric.least_scale)
                found.append(Gap(metric.stage, size, name, (a, b), metric.drifts))
        if found:
            gaps.append(min(found, key=lambda gap: gap.size))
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


# ---------------------------------------------------------------------------- reading


def number(value: Any, name: str) -> float:
    """Null is NaN. Some loggers write numbers as text."""
    if value is None:
        return math.nan
    try:
        if not isinstance(value, bool):
            return float(value)
    except (ValueError, TypeError, OverflowError):
        pass
    raise ValueError(f"{name} must be a number, not {excerpt(repr(value), 40)}")


def step_of(row: dict[str, Any]) -> int:
    if row.get("step") is None:
        raise ValueError('it needs a "step": the number of updates done')
    step = number(row["step"], "step")
    if not step.is_integer() or step < 0:
        raise ValueError(f"step must be a whole number from 0 up, not {row['step']!r}")
    return int(step)


def is_evaluation(row: dict[str, Any]) -> bool:
    mode = row.get("mode")
    if mode not in (None, "train", "eval"):
        raise ValueError(f'mode must be "train" or "eval", not {excerpt(repr(mode), 40)}')
    # A log that was saved as a table has a null loss in the row of each evaluation. That is no NaN.
    filled = [name for name, value in row.items() if value is not None]
    has_only_eval = any(name.startswith("eval_") for name in filled) and not METRICS.keys() & filled
    return mode == "eval" or has_only_eval


def compared_metrics(row: dict[str, Any]) -> dict[str, float]:
    metrics = {name: number(row[name], name) for name in METRICS if name in row}
    if _LENGTH in metrics and "turns" in row:
        metrics[_EPISODE_LENGTH] = metrics[_LENGTH] * number(row["turns"], "turns")
    return metrics


def read_foreign(path: Path) -> tuple[Records, list[str]]:
    """Another trainer's training records, and its other metrics' names. A step may have several lines."""
    records: Records = {}
    others: dict[str, None] = {}
    for line, row in read_rows(path, ()):
        try:
            if is_evaluation(row):
                continue
            others |= dict.fromkeys(name for name in row if name not in (*METRICS, "step", "mode"))
            _add(records, step_of(row), compared_metrics(row))
        except ValueError as error:
            raise UserError(f"{path}, line {line}: {error}.") from error
    return dict(sorted(records.items())), list(others)


def _add(records: Records, step: int, metrics: dict[str, float]) -> None:
    for name, value in metrics.items():
        if step == 0:
            raise ValueError(f"{name} is logged at step 0, but a step counts the updates done: start at 1")
        record = records.setdefault(step, {})
        earlier = record.get(name, math.nan)
        if math.isnan(earlier):
            record[name] = value
        elif value != earlier and not math.isnan(value):
            raise ValueError(
                f"step {step} has a second {name}: {value} after {earlier}. Log each update once, with its "
                'micro-batches added up, in a fresh file for each run. Give an evaluation "mode": "eval"'
            )
