"""Walks through two runs, update by update and stage by stage, until they differ."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from plaingrpo.diff.gap import STAGES, Gap
from plaingrpo.diff.metrics import metric_gaps
from plaingrpo.diff.rollouts import logp_gap, rollout_gaps
from plaingrpo.diff.run import Run
from plaingrpo.diff.tolerance import Tolerance
from plaingrpo.diff.weights import Weights, refuse_missing, weight_gap, weights_in

_Gaps = Iterator[tuple[int, Gap]]  # each after its update


class Difference(NamedTuple):
    step: int  # the update, from 1
    earliest: int  # before `step` if the logs are sparse: the runs may have parted in any update from here
    gap: Gap
    limit: float


class Comparison:
    """Making one compares the runs as far as both go. `difference` is then the first one, or None."""

    def __init__(self, first: Run, second: Run, tolerance: Tolerance) -> None:
        self.first = first
        self.second = second
        self.runs = (first, second)
        self.tolerance = tolerance
        self.updates = min(first.last, second.last)
        self.compared: dict[str, set[int]] = {stage: set() for stage in STAGES}  # the updates, for each stage
        self.weights_seen: set[int] = set()  # the updates after which they agree, saved or as log-probs
        self.other_loss: Difference | None = None  # a loss that is only logged in another way
        self._logged = first.records.keys() & second.records.keys()
        self._last_logged = 0  # of those, before the update in hand
        self.difference = self._first_difference()

    def _first_difference(self) -> Difference | None:
        """Equal trainers can log other losses, so a loss waits for the gradient norm and the weights."""
        loss = None
        for step, gap in self._gaps():
            if gap.stage == "loss" and (loss or self.other_loss):
                continue
            self.compared[gap.stage].add(step)
            if not self.tolerance.allows(gap):
                difference = Difference(step, self._earliest(step, gap), gap, self.tolerance.limit(gap))
                if gap.stage != "loss":
                    return loss or difference
                loss = difference
            elif loss and gap.stage == "weights" and loss.step in self.compared["gradient norm"]:
                self.other_loss = loss
                loss = None
        return loss

    def _earliest(self, step: int, gap: Gap) -> int:
        """The update after the last one that is known to agree."""
        agreed = self._logged | self.weights_seen
        if gap.stage in ("loss", "gradient norm", "learning rate"):  # one of them may be logged less often
            agreed = self.compared[gap.stage]
        return 1 + max((n for n in agreed if n < step), default=0)

    def _gaps(self) -> _Gaps:
        """In the order in which things happen."""
        first, second = self.runs
        for step in range(1, self.updates + 1):
            yield from self._gaps_in(step)
            if step in first.checkpoints and step in second.checkpoints:
                saved = [weights_in(run.checkpoints[step]) for run in self.runs]
                yield from self._weight_gaps(step, *saved)
            self.tolerance.widen(step)

        shorter, longer = sorted(self.runs, key=lambda run: run.last)
        finals = [run.final_weights() for run in self.runs]
        # A sparse log may end before its run does. The final weights then show how far that went.
        logs_every_update = 0 < len(shorter.records) == shorter.last
        if shorter.last == longer.last or (all(finals) and not logs_every_update):
            self.updates = longer.last
            yield from self._weight_gaps(self.updates, *finals)
        elif any(self.compared.values()):
            element = "the last update that is logged or saved"
            yield self.updates + 1, Gap("prompts", math.inf, element, (first.last, second.last))

    def _gaps_in(self, step: int) -> _Gaps:
        """From the prompts to the learning rate."""
        gaps: list[Gap] = []
        is_new = [step in run.sampling_updates for run in self.runs]
        if all(is_new):
            sampled = [run.sampled(step) for run in self.runs]
            gaps += rollout_gaps(*sampled)
            for gap in gaps:  # the log-probs say something only if the prompts agree
                if gap.stage == "prompts":
                    yield step, gap
            yield from self._logp_gaps(step, logp_gap(*sampled))
        elif any(is_new) and all(run.is_ours and run.sampling_updates for run in self.runs):
            yield step, Gap("prompts", math.inf, "whether the batch is new", (is_new[0], is_new[1]))
        if step in self._logged:
            gaps += metric_gaps(
                self.first.records, self.second.records, range(self._last_logged + 1, step + 1)
            )
            self._last_logged = step
        for gap in sorted(gaps, key=lambda gap: STAGES.index(gap.stage)):
            yield step, gap

    def _logp_gaps(self, step: int, gap: Gap | None) -> _Gaps:
        """Log-probs that agreed at first and now differ show that the update before left other weights."""
        if gap is None:
            return
        if self.compared["samples"] and step - 1 not in self.weights_seen and not self.tolerance.allows(gap):
            yield step - 1, gap._replace(stage="weights", element=f"in update {step}, {gap.element}")
        yield step, gap
        # A replay copies its log-probs, and another trainer may have done so too.
        if all(run.is_ours and not run.config.get("replay") for run in self.runs):
            self.weights_seen.add(step - 1)

    def _weight_gaps(self, step: int, first: Weights, second: Weights) -> _Gaps:
        if not (first and second):
            return
        # Another trainer may save more tensors than we do, such as a value head or a tied one twice.
        if self.first.is_ours or not self.second.is_ours:
            refuse_missing(first, second)
        if self.second.is_ours or not self.first.is_ours:
            refuse_missing(second, first)
        records = [record for run in self.runs for record in run.records.values()]
        rates = [record["learning_rate"] for record in records if record.get("learning_rate", -1) >= 0]
        reach = step * max(rates, default=math.inf)  # Adam moves a weight by about the rate in an update
        start = self.first.starting_weights() or self.second.starting_weights()
        yield step, weight_gap(first, second, start, reach, step * self.tolerance.rounding)
        self.weights_seen.add(step)
