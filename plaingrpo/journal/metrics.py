"""Metrics under TRL's names, pooled over tokens or completions so that no batch size changes them."""

import math
import statistics
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np
from torch import Tensor

from plaingrpo import Json, UserError
from plaingrpo.collate import Batch, Rollout, groups_of
from plaingrpo.config import Config
from plaingrpo.console import excerpt
from plaingrpo.ranks.ranks import Ranks

SAMPLER_GAP = "sampling/sampling_logp_difference/max"

# The metrics that are noted after a reward's own, for training and for evaluation alike.
_OF_TOKENS = {"loss", "entropy", "cispo_clip_ratio", SAMPLER_GAP}
_OF_TOKENS |= {f"clip_ratio/{x}" for x in ("low_mean", "high_mean", "region_mean", "low_min", "high_max")}
_OF_LENGTHS: Json = {"mean": statistics.fmean, "min": min, "max": max}
_TIED = 1e-8  # as in TRL, rewards with at most this standard deviation count as equal

_Statistic = Callable[[list[float]], float]
Sums = dict[str, list[float]]  # for each name: the sum of its values, and their number

# What grpo.py itself puts into a record.
_OF_EVERY_RECORD = ("mode", "step", "loss", "reward", "grad_norm", "eval_reward", "rollouts")


def refuse_hiding(names: Iterable[str], ours: Collection[str], origin: str) -> None:
    """A user's metric may have any name but one of ours. `origin` says where it came from, with {} for it."""
    for name in names:
        if name in ours:
            raise UserError(f"{origin.format(repr(name))}, which would hide ours. Rename it.")


def pass_at_k(n: int, right: int, k: int) -> float:
    """The chance that k of the n samples, drawn without replacement, hold a right one."""
    return 1 - math.comb(n - right, k) / math.comb(n, k)


def std(values: list[float]) -> float:
    return float(np.std(values, ddof=1)) if len(values) > 1 else math.nan


class Tally:
    """The metrics of one generation batch, update or evaluation, while they add up.

    None and NaN are skipped, and a metric with nothing to measure is NaN.
    """

    def __init__(self, cfg: Config) -> None:
        self._cfg = cfg
        self._sums: Sums = {}
        self._kept: dict[str, tuple[_Statistic, list[float]]] = {}
        self._of_rewards: set[str] = set()  # the names that a reward gave to log_metric

    def add(self, name: str, values: Any) -> None:
        """For their mean, which takes no memory, however many tokens there are."""
        add_sums(self._sums, {name: _sum_and_count(name, values)})

    def keep(self, name: str, values: Any, statistic: _Statistic) -> None:
        """For any other statistic."""
        _, kept = self._kept.setdefault(name, (statistic, []))
        kept += _numbers(values)

    def add_rollouts(self, rollouts: list[Rollout], has_env: bool, later: set[str]) -> None:
        """`later` names the caller's own metrics, which a reward may not log."""
        rewards = [rollout.reward for rollout in rollouts]
        self.add("reward", rewards)
        self.keep("reward_std", rewards, std)
        for name in rollouts[0].scores:
            scores = [rollout.scores[name] for rollout in rollouts]
            self.add(f"rewards/{name}/mean", scores)
            self.keep(f"rewards/{name}/std", scores, std)

        turns = [turn for rollout in rollouts for turn in rollout.turns]
        lengths = [len(turn.ids) for turn in turns]
        ended_lengths = [len(turn.ids) for turn in turns if turn.finish_reason != "length"]
        for name, statistic in _OF_LENGTHS.items():
            self.keep(f"completions/{name}_length", lengths, statistic)
            self.keep(f"completions/{name}_terminated_length", ended_lengths, statistic)
        self.add("completions/clipped_ratio", [turn.finish_reason == "length" for turn in turns])
        self.add("frac_unscored", [reward is None for reward in rewards])
        if has_env or len(turns) > len(rollouts):
            self.add("turns", [len(rollout.turns) for rollout in rollouts])

        for group in groups_of(rollouts):
            spread = std(_numbers([rollout.reward for rollout in group]))
            self.add("frac_reward_zero_std", [spread <= _TIED])

        ours = ((self._sums | self._kept).keys() - self._of_rewards) | later | _OF_TOKENS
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
        self.keep(SAMPLER_GAP, sorted(_numbers(gap[mask].abs()))[-1:], max)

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
        lengths = mask.sum(1).double()
        if trained.any():
            self.keep("clip_ratio/low_min", low.sum(1) / lengths, min)
            self.keep("clip_ratio/high_max", high.sum(1) / lengths, max)

    def summary(self) -> dict[str, float]:
        record = means(self._sums)
        for name, (statistic, values) in self._kept.items():
            if_empty = 0.0 if name.endswith("_terminated_length") else math.nan  # as in TRL
            record[name] = statistic(values) if values else if_empty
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


def add_own(sums: Sums, record: Json, ranks: Ranks) -> None:
    """Add whatever an edit has put into one of grpo.py's records, on any rank."""
    mine = {str(name): _sum_and_count(name, x) for name, x in record.items() if name not in _OF_EVERY_RECORD}
    for theirs in ranks.gather(mine):
        add_sums(sums, theirs)


def _sum_and_count(name: str, value: Any) -> list[float]:
    try:
        numbers = _numbers(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UserError(
            f"record[{name!r}] is {excerpt(repr(value))}. Give a number, or a list or tensor of them."
        ) from error
    return [sum(numbers), len(numbers)]


def _numbers(values: Any) -> list[float]:
    """Those in a number, a list or a tensor, but for None and NaN."""
    numbers = np.array(values.tolist() if isinstance(values, Tensor) else values, dtype=float)
    return numbers[~np.isnan(numbers)].tolist()
