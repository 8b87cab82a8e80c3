"""The numbers that an edit adds to a record. They are pooled over calls and ranks, as a sum and a count."""

import math
from collections.abc import Collection
from typing import Any

import torch

from plaingrpo import UserError
from plaingrpo.console import excerpt
from plaingrpo.journal.metrics import total
from plaingrpo.ranks.ranks import Ranks

Sums = dict[str, list[float]]  # for each name: the sum of its values, and their number

_OF_EVERY_RECORD = ("mode", "step", "loss", "reward", "grad_norm", "eval_reward", "rollouts")


def add_sums(sums: Sums, more: Sums) -> None:
    for name, (added, count) in more.items():
        so_far, count_so_far = sums.get(name, [0.0, 0])
        sums[name] = [so_far + added, count_so_far + count]


def means(sums: Sums) -> dict[str, float]:
    return {name: added / count if count else math.nan for name, (added, count) in sums.items()}


class OwnMetrics:
    """The values that this rank has logged, until they are collected."""

    def __init__(self) -> None:
        self._sums: Sums = {}

    def log_added(self, record: dict[str, Any]) -> None:
        """Whatever an edit has added to one of grpo.py's records."""
        for name, value in record.items():
            if name not in _OF_EVERY_RECORD:
                numbers = [x for x in _numbers(name, value) if not math.isnan(x)]
                add_sums(self._sums, {str(name): [total(numbers), len(numbers)]})

    def collect(self, ranks: Ranks, ours: Collection[str]) -> Sums:
        """What all ranks have logged since the last call. The names in `ours` are refused."""
        collected: Sums = {}
        for sums in ranks.gather(self._sums):
            add_sums(collected, sums)
        self._sums = {}
        for name in collected:
            if name in ours:
                raise UserError(f"record[{name!r}] would hide another metric. Rename it.")
        return collected


def _numbers(name: str, value: Any) -> list[float]:
    if value is None:
        return []
    try:
        return torch.as_tensor(value, dtype=torch.float64, device="cpu").flatten().tolist()
    except (TypeError, ValueError, RuntimeError) as error:
        raise UserError(
            f"record[{name!r}] is {excerpt(repr(value))}. Give a number, or a list or tensor of them."
        ) from error
