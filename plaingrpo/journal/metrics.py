"""Metrics under TRL's names, pooled over tokens or completions so that no batch size changes them."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from plaingrpo import UserError
from plaingrpo.collate import Batch, Rollout, groups_of
from plaingrpo.config import Config
from plaingrpo.console import excerpt
from plaingrpo.ranks.ranks import Ranks

SAMPLER_GAP = "sampling/sampling_logp_difference/max"

# The metrics that are noted after a reward's own, for training and for evaluation alike.
_OF_TOKENS = {"loss", "entropy", "cispo_clip_ratio", SAMPLER_GAP}
_OF_TOKENS |= {f"clip_ratio/{x}" for x in ("low_mean", "high_mean", "region_mean", "low_min", "high_max")}
_TIED = 1e-8  # as in TRL, rewards with at most this standard deviation count as equal

_Statistic = Literal["mean", "std", "sum", "min", "max"]
Sums = dict[str, list[float]]  # for each name: the sum of its values, and their number

# What grpo.py itself puts into a record.
_OF_EVERY_RECORD = ("mode", "step", "loss", "reward", "grad_norm", "eval_reward", "rollouts")


def refuse_hiding(names: Iterable[str], ours: Collection[str], origin: str) -> None:
    """A user's metric may have any name but one of ours. `origin` says where it came from, with {} for it."""
    for name in names:
        if name in ours:
            raise UserError(f"{origin.format(repr(name))}, which would hide ours. Rename it.")


def _total(values: list[float]) -> float:
    try:
        return math.fsum(values)
    except (OverflowError, ValueError):  # a reward may log anything, infinities too
        return sum(values)


def pass_at_k(n: int, right: int, k: int) -> float:
    """The chance that k of the n samples, drawn without replacement, hold a right one."""
    return 1 - math.comb(n - right, k) / math.comb(n, k)


@dataclass
class _Running:
    """One statistic of a stream of numbers, in constant memory."""

    statistic: _Statistic
    if_empty: float = math.nan
    count: int = 0
    sum: float = 0.0
    squares: float = 0.0  # the sum of squared distances from the mean
    min: float = math.inf
    max: float = -math.inf

    def add(self, new: list[float]) -> None:
        if not new:
            return
        n = len(new)
        added = _total(new)
        if self.statistic == "std":  # the new numbers' own squares, and a term for how far their mean is off
            mean = added / n
            shift = mean - self.sum / self.count if self.count else 0.0
            self.squares += sum((x - mean) * (x - mean) for x in new)
            self.squares += shift * shift * n * self.count / (n + self.count)
        self.count += n
        self.sum += added
        self.min = min(self.min, *new)
        self.max = max(self.max, *new)

    def value(self) -> float:
        if self.statistic == "std":
            return math.sqrt(self.squares / (self.count - 1)) if self.count > 1 else math.nan
        if not self.count:
            return self.if_empty
        values = {"mean": self.sum / self.count, "sum": self.sum, "min": self.min, "max": self.max}
        return float(values[self.statistic])


class Tally:
    """The metrics of one generation batch, update or evaluation, while they add up."""

    def __init__(self, cfg: Config) -> None:
        self._cfg = cfg
        self._running: dict[str, _Running] = {}
        self._of_rewards: set[str] = set()  # the names that a reward gave to log_metric

    def add(
        self,
        name: str,
        values: Iterable[float | None] | Tensor,
        statistic: _Statistic = "mean",
        if_empty: float = math.nan,
    ) -> None:
        """None and NaN are skipped."""
        listed = values.tolist() if isinstance(values, Tensor) else values
        numbers = [x for x in listed if x is not None and not math.isnan(x)]
        self._running.setdefault(name, _Running(statistic, if_empty)).add(numbers)

    def add_rollouts(self, rollouts: list[Rollout], has_env: bool, later: set[str]) -> None:
        """`later` names the caller's own metrics, which a reward may not log."""
        rewards = [rollout.reward for rollout in rollouts]
        self.add("reward", rewards)
        self.add("reward_std", rewards, "std")
        for name in rollouts[0].scores:
            scores = [rollout.scores[name] for rollout in rollouts]
            self.add(f"rewards/{name}/mean", scores)
            self.add(f"rewards/{name}/std", scores, "std")

        turns = [turn for rollout in rollouts for turn in rollout.turns]
        lengths = [len(turn.ids) for turn in turns]
        ended_lengths = [len(turn.ids) for turn in turns if turn.finish_reason != "length"]
        for statistic in ("mean", "min", "max"):
            self.add(f"completions/{statistic}_length", lengths, statistic)
            self.add(
                f"completions/{statistic}_terminated_length", ended_lengths, statistic, if_empty=0
            )  # as TRL
        self.add("completions/clipped_ratio", [turn.finish_reason == "length" for turn in turns])
        self.add("frac_unscored", [reward is None for reward in rewards])
        if has_env or len(turns) > len(rollouts):
            self.add("turns", [len(rollout.turns) for rollout in rollouts])

        for group in groups_of(rollouts):
            spread = _Running("std")
            spread.add([rollout.reward for rollout in group if rollout.reward is not None])
            self.add("frac_reward_zero_std", [spread.value() <= _TIED])

        ours = (self._running.keys() - self._of_rewards) | later | _OF_TOKENS
        if self._cfg.beta:
            ours.add("kl")
        for rollout in rollouts:
            refuse_hiding(rollout.metrics, ours, "a reward called log_metric({})")
            for name, values in rollout.metrics.items():
                self._of_rewards.add(name)
                self.add(name, values)

    def add_tokens(self, batch: Batch, logps: Tensor, entropy: Tensor, loss: Any) -> None:
        """`loss` is from grpo_loss."""
        cfg = self._cfg
        mask = batch.loss_mask
        self.add("entropy", entropy[mask])
        if cfg.beta:
            self.add("kl", loss.kl[mask])
        gap = batch.old_logps_or(logps) - batch.sampler_logps
        self.add(SAMPLER_GAP, gap[mask].abs(), "max")

        low = loss.clipped_low  # [N, T], and bool
        high = loss.clipped_high
        trained = mask.any(1)  # [N]

        def add_share(name: str, clipped: Tensor) -> None:
            is_whole = cfg.importance_sampling_level == "sequence"  # then a completion is clipped as a whole
            self.add(name, clipped[trained].any(1) if is_whole else clipped[mask])

        if cfg.loss_type == "cispo":
            add_share("cispo_clip_ratio", high)
            return
        add_share("clip_ratio/low_mean", low)
        add_share("clip_ratio/high_mean", high)
        add_share("clip_ratio/region_mean", low | high)
        if trained.any():
            lengths = mask.sum(1)
            self.add("clip_ratio/low_min", (low.sum(1).double() / lengths)[trained], "min")
            self.add("clip_ratio/high_max", (high.sum(1).double() / lengths)[trained], "max")

    def summary(self) -> dict[str, float]:
        """NaN stands for a metric with nothing to measure."""
        record = {name: running.value() for name, running in self._running.items()}
        if "reward" in record and self._cfg.scale_rewards == "batch":  # TRL then tests the batch's spread
            record["frac_reward_zero_std"] = float(record["reward_std"] <= _TIED)
        return record


# ---------------------------------------------------------------------------- means that are still adding up


def add_sums(sums: Sums, more: Sums) -> None:
    for name, (added, count) in more.items():
        so_far, count_so_far = sums.get(name, [0.0, 0])
        sums[name] = [so_far + added, count_so_far + count]


def means(sums: Sums) -> dict[str, float]:
    return {name: added / count if count else math.nan for name, (added, count) in sums.items()}


def add_own(sums: Sums, record: dict[str, Any], ranks: Ranks) -> None:
    """Add whatever an edit has put into one of grpo.py's records, on any rank."""
    mine = {str(name): _sum_and_count(name, x) for name, x in record.items() if name not in _OF_EVERY_RECORD}
    for theirs in ranks.gather(mine):
        add_sums(sums, theirs)


def _sum_and_count(name: str, value: Any) -> list[float]:
    try:
        tensor = torch.as_tensor(math.nan if value is None else value, dtype=torch.float64, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise UserError(
            f"record[{name!r}] is {excerpt(repr(value))}. Give a number, or a list or tensor of them."
        ) from error
    numbers = tensor[~tensor.isnan()].tolist()
    return [_total(numbers), len(numbers)]
