"""Metrics under TRL's names, pooled over tokens or completions so that no batch size changes them."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from plaingrpo._rollouts import Rollout, groups_of
from plaingrpo.collate import Batch

if TYPE_CHECKING:
    from plaingrpo.grpo import Config, Loss

SAMPLER_GAP = "sampling/sampling_logp_difference/max"


@dataclass
class Running:
    """Statistics of a stream of numbers, in constant memory. None and NaN are skipped."""

    n: int = 0
    total: float = 0.0
    squares: float = 0.0  # of the distances from the mean
    low: float = math.inf
    high: float = -math.inf

    def add(self, values: Iterable[float | None]) -> None:
        new = [x for x in values if x is not None and x == x]
        if new:
            n, total = len(new), math.fsum(new)
            shift = total / n - self.mean if self.n else 0.0
            self.squares += sum((x - total / n) * (x - total / n) for x in new)
            self.squares += shift * shift * n * self.n / (n + self.n)
            self.n, self.total = self.n + n, self.total + total
            self.low, self.high = min(self.low, *new), max(self.high, *new)

    @property
    def mean(self) -> float:
        return self.total / self.n if self.n else math.nan

    @property
    def std(self) -> float:
        return math.sqrt(self.squares / (self.n - 1)) if self.n > 1 else math.nan


def pass_at_k(n: int, right: int, k: int) -> float:
    """The chance that k of the n samples, drawn without replacement, hold a right one."""
    return 1 - math.comb(n - right, k) / math.comb(n, k)


class Tally:
    def __init__(self, cfg: "Config") -> None:
        self.cfg = cfg
        self.loss = 0.0
        self.means: dict[str, Running] = defaultdict(Running)  # each reported as its mean, under its name
        self._streams: dict[str, Running] = defaultdict(Running)

    def add_rollouts(self, rollouts: list[Rollout]) -> None:
        turns = [turn for rollout in rollouts for turn in rollout.turns]
        self._streams["reward"].add(rollout.reward for rollout in rollouts)
        self._streams["length"].add(len(turn.ids) for turn in turns)
        self._streams["terminated_length"].add(
            len(turn.ids) for turn in turns if turn.finish_reason != "length"
        )
        self.means["completions/clipped_ratio"].add(turn.finish_reason == "length" for turn in turns)
        self.means["frac_unscored"].add(rollout.reward is None for rollout in rollouts)
        if self.cfg.env or len(turns) > len(rollouts):
            self.means["turns"].add(len(rollout.turns) for rollout in rollouts)
        for name in rollouts[0].scores:
            self._streams[f"rewards/{name}"].add(rollout.scores[name] for rollout in rollouts)
        for rollout in rollouts:
            for name, values in rollout.metrics.items():
                self.means[name].add(values)
        for group in groups_of(rollouts):
            spread = Running()
            spread.add(rollout.reward for rollout in group)
            self.means["frac_reward_zero_std"].add([spread.std <= 1e-8])

    def add_tokens(self, batch: Batch, logps: Tensor, entropy: Tensor, loss: "Loss", scale: float) -> None:
        """`logps` and `entropy` are NaN on rows that needed no forward pass. Those cannot be clipped."""
        mask, cfg = batch.loss_mask, self.cfg
        scored, lengths = mask & ~logps.isnan(), mask.sum(1)
        self.loss += scale * float(loss.total)
        self._add("entropy", entropy[scored])
        self._add("frac_tokens_scored", scored[mask])
        if cfg.beta:
            self._add("kl", loss.kl[mask])
        gaps = (batch.old_logps_or(logps) - batch.sampler_logps)[scored].abs()
        self._streams["gap"].add([float(gaps.max())] if len(gaps) else [])

        low, high, live = loss.clipped_low, loss.clipped_high, lengths > 0
        shares = {
            "clip_ratio/low_mean": low,
            "clip_ratio/high_mean": high,
            "clip_ratio/region_mean": low | high,
        }
        for name, clipped in ({"cispo_clip_ratio": high} if cfg.loss_type == "cispo" else shares).items():
            self._add(
                name, clipped[live].any(1) if cfg.importance_sampling_level == "sequence" else clipped[mask]
            )
        self._streams["low"].add((low.sum(1).double() / lengths)[live].tolist())
        self._streams["high"].add((high.sum(1).double() / lengths)[live].tolist())

    def _add(self, name: str, values: Tensor) -> None:
        self.means[name].n += len(values)
        self.means[name].total += float(values.double().sum())

    def summary(self) -> dict[str, float]:
        """NaN stands for a metric with nothing to measure."""
        streams, record = self._streams, dict[str, float]()
        if "reward" in streams:
            record |= {"reward": streams["reward"].mean, "reward_std": streams["reward"].std}
            for name, stream in streams.items():
                if name.startswith("rewards/"):
                    record |= {f"{name}/mean": stream.mean, f"{name}/std": stream.std}
                elif name.endswith("length"):
                    values = {"mean": stream.mean, "min": stream.low, "max": stream.high}
                    record |= {
                        f"completions/{kind}_{name}": x if stream.n else 0 for kind, x in values.items()
                    }
        record |= {name: stream.mean for name, stream in self.means.items()}
        if "reward" in streams and self.cfg.scale_rewards == "batch":  # TRL then tests the batch's spread
            record["frac_reward_zero_std"] = float(streams["reward"].std <= 1e-8)
        if "gap" in streams:
            record |= {"loss": self.loss, SAMPLER_GAP: streams["gap"].high if streams["gap"].n else math.nan}
            if self.cfg.loss_type != "cispo" and streams["low"].n:
                record |= {
                    "clip_ratio/low_min": streams["low"].low,
                    "clip_ratio/high_max": streams["high"].high,
                }
        return record


def cannot_learn(history: dict[str, float], rollouts: list[Rollout], summary: dict[str, float]) -> str | None:
    """Count the streaks of groups that teach nothing. Returns why, while such a streak lasts."""
    groups = groups_of(rollouts)
    rewards = [{rollout.reward for rollout in group} - {None} for group in groups]
    tied, cut_off = all(len(values) < 2 for values in rewards), summary["completions/clipped_ratio"] >= 0.9
    if not tied:  # later ties at this level mean that the task is solved
        history["best"] = max(
            history.get("best", -math.inf), *(x for values in rewards for x in values if x is not None)
        )
    stuck = cut_off or (tied and not summary["reward"] >= history.get("best", math.inf))
    history["groups"] = history.get("groups", 0) + len(groups) if stuck else 0
    history["generations"] = history.get("generations", 0) + 1 if stuck else 0
    if not stuck:
        return None
    if (share := summary["completions/clipped_ratio"]) > 0.5:
        effect = "every group ties, so the run cannot learn" if tied else "the run cannot learn to finish"
        return f"{share:.0%} of the answers are cut off, and {effect}. Raise --max_completion_length."
    if summary["frac_unscored"] == 1:
        return "the reward returns None for every answer, so the run cannot learn. Check the answer column."
    return (
        f"every group ties (mean reward {summary['reward']:.3g}), so all advantages are 0 and the run cannot "
        "learn. Check the rewards in rollouts.jsonl, or try easier data or more --num_generations."
    )
