"""Walks through two runs, update by update and stage by stage, until they differ."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from plaingrpo import UserError
from plaingrpo.diff.gap import STAGES, Gap
from plaingrpo.diff.metrics import METRICS, metric_gaps
from plaingrpo.diff.rollouts import logp_gap, rollout_gaps
from plaingrpo.diff.run import Run
from plaingrpo.diff.tolerance import Tolerance
from plaingrpo.diff.weights import Weights, weight_gap


@dataclass(frozen=True)
class Difference:
    step: int  # the update, from 1
    earliest: int  # before `step` if the logs are sparse: the runs may have parted in any update from here
    gap: Gap
    limit: float


class Comparison:
    """Making one compares the runs. `difference` is then the first one, or None."""

    def __init__(self, first: Run, second: Run, tolerance: float | None) -> None:
        self.first = first
        self.second = second
        self.tolerance = Tolerance(first, second, tolerance)
        self.updates = min(first.last, second.last)  # that both runs have made
        self.compared: dict[str, set[int]] = {stage: set() for stage in STAGES}  # the updates, for each stage
        self.lone_tensors: set[str] = set()  # that only one run has saved
        self._weights_seen: set[int] = set()  # the updates after which they agree, saved or as log-probs
        self._logged = first.records.keys() & second.records.keys()
        self._last_logged = 0  # of those, before the update in hand
        self._rate = 0.0  # the highest learning rate so far

        self.difference = self._first_difference()
        if not self.difference and not any(self.compared.values()):
            raise UserError(
                f"{first} and {second} have nothing in common: {_contents(first)}, and {_contents(second)}. "
                f"Log some of {', '.join(METRICS)} at the same steps."
            )

    def saw_weights_after(self, update: int) -> bool:
        return update in self._weights_seen

    def _first_difference(self) -> Difference | None:
        for step, gap in self._gaps():
            self.compared[gap.stage].add(step)
            if not self.tolerance.allows(gap):
                return Difference(step, self._earliest(step, gap), gap, self.tolerance.limit(gap))
        return None

    def _earliest(self, step: int, gap: Gap) -> int:
        """The update after the last one that is known to agree."""
        agreed = max((n for n in self._logged | self._weights_seen if n < step), default=0)
        if gap.stage in ("loss", "gradient norm", "learning rate"):  # one of them may be logged less often
            agreed = max((n for n in self.compared[gap.stage] if n < step), default=0)
        return agreed + 1

    def _gaps(self) -> Iterator[tuple[int, Gap]]:
        """Each gap with its update, in the order in which things happen. It goes on only if a gap passes."""
        first = self.first
        second = self.second
        for step in range(1, self.updates + 1):
            for run in (first, second):
                self._rate = max(self._rate, run.records.get(step, {}).get("learning_rate", 0))
            yield from self._gaps_in(step)
            if step in first.checkpoints and step in second.checkpoints:
                yield from self._weight_gaps(step, first.weights(step), second.weights(step))
            self.tolerance.widen(step)

        shorter, longer = sorted((first, second), key=lambda run: run.last)
        if shorter.has_known_length and 0 < shorter.last < longer.last:
            gap = Gap("prompts", math.inf, "the number of updates", (first.last, second.last))
            yield shorter.last + 1, gap
        elif first.is_finished and second.is_finished and longer.last:
            yield from self._weight_gaps(longer.last, first.final_weights(), second.final_weights())

    def _gaps_in(self, step: int) -> Iterator[tuple[int, Gap]]:
        """From the prompts to the learning rate."""
        gaps = []
        first_samples = step in self.first.sampling_updates
        second_samples = step in self.second.sampling_updates
        if first_samples and second_samples:
            first = self.first.sampled(step)
            second = self.second.sampled(step)
            gaps = rollout_gaps(first, second)
            for gap in gaps:  # the log-probs say something only if the prompts agree
                if gap.stage == "prompts":
                    yield step, gap
            yield from self._logp_gaps(step, logp_gap(first, second))
        elif first_samples != second_samples and self._log_all_rollouts():
            values = ("new", "used again") if first_samples else ("used again", "new")
            yield step, Gap("prompts", math.inf, "the batch", values)
        if step in self._logged:
            updates = range(self._last_logged + 1, step + 1)
            gaps += metric_gaps(self.first.records, self.second.records, updates)
            self._last_logged = step
        for gap in sorted(gaps, key=lambda gap: STAGES.index(gap.stage)):
            yield step, gap

    def _log_all_rollouts(self) -> bool:
        return all(run.is_ours and run.sampling_updates for run in (self.first, self.second))

    def _logp_gaps(self, step: int, gap: Gap | None) -> Iterator[tuple[int, Gap]]:
        """Log-probs that agreed at first and now differ show that the update before left other weights."""
        if gap is None:
            return
        agreed_before = bool(self.compared["samples"])
        if agreed_before and not self.saw_weights_after(step - 1) and gap.size > self.tolerance.limit(gap):
            yield step - 1, replace(gap, stage="weights", element=f"in update {step}, {gap.element}")
        yield step, gap
        # A replay copies its log-probs, and another trainer may have done so too.
        if all(run.is_ours and not run.config.get("replay") for run in (self.first, self.second)):
            self._weights_seen.add(step - 1)

    def _weight_gaps(self, step: int, first: Weights, second: Weights) -> Iterator[tuple[int, Gap]]:
        if first.stored and second.stored:
            self.lone_tensors |= first.stored.keys() ^ second.stored.keys()
        gap = weight_gap(first, second, step, self._rate)
        if gap:
            yield step, gap
            self._weights_seen.add(step)


def _contents(run: Run) -> str:
    logged = set().union(*run.records.values())
    names = [name for name in METRICS if name in logged]
    if names:
        return f"{run} logs {', '.join(names)} in steps {min(run.records)} to {max(run.records)}"
    if run.other_metrics:
        return f"{run} logs only {', '.join(run.other_metrics)}"
    return f"{run} logs no update"
