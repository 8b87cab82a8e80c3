"""Holds the updates of all scenarios to one objective, which the audit's search finds."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import starmap
from typing import NamedTuple

import torch
from torch import Tensor

from plaingrpo import Values
from plaingrpo.audit import words
from plaingrpo.audit.catalogue import BUG, CONVENTION, ROUNDED_TIE, WIRING, Slots
from plaingrpo.audit.compare import compare_results
from plaingrpo.audit.request import make_step, read_request
from plaingrpo.audit.step import Step
from plaingrpo.audit.trace import Trace
from plaingrpo.audit.verdict import Finding

_GRADIENT = ["logps_grad"]
_OF_THE_JOB = ("beta", "max_completion_length", "per_device_train_batch_size")
_KL_WEIGHTS = ("beta", "kl_in_rewards", "kl_in_advantages")
# On one batch the batch's std is only a factor, so other objectives may fit as well. These win such a tie.
_LIKELIER = ["scale_rewards=none", "baseline=leave_one_out", "normalizer=constant", "normalizer=sequence"]
_MOST_MISSES = 3
_PRECISION = "float16"  # a trace that is worked out from float32 gradients has lost some digits
_MASKS_CUT_OFF = "mask_truncated_completions"  # no slot, since a trace's mask is taken as given


def bug(name: str, detail: str = "") -> Finding:
    kind = CONVENTION if name == ROUNDED_TIE else BUG
    return Finding(name, kind, f"{WIRING[name]}: {detail}" if detail else WIRING[name], 1.0)


class Update(NamedTuple):
    """What one update's gradient shows."""

    traces: list[Trace]  # it made one of these
    fits: Callable[[Tensor], bool]  # whether it could come from this gradient of the log-probs
    gives_all: Callable[[Tensor], bool]  # the same for all weights, and not the output layer alone
    has_stopped: Tensor  # [N]: the completion was not cut off
    is_clipped: bool


@dataclass
class Objective:
    """What is known so far of the trainer's."""

    flags: Values
    found: Slots = field(default_factory=dict)  # where it differs from the flags
    first: Step | None = None  # the first update that was explained in full, which must stay explained
    misses: int = 0  # updates that the search could not explain
    other_flags: set[str] = field(default_factory=set)

    def judge(self, update: Update, options: Values) -> list[Finding]:
        traces, fits, gives_all, has_stopped, is_clipped = update
        request = read_request(
            traces[0], _PRECISION, _LIKELIER, self.flags | {x: options[x] for x in _OF_THE_JOB}
        )
        size = request.cfg.per_device_train_batch_size
        if request.cfg.normalizer_in_use == "micro_batch" and 1 < size < len(has_stopped):
            raise NotImplementedError("which completions shared a micro-batch cannot be seen")
        should_mask = request.cfg.mask_truncated_completions

        def has_other_mask(step: Step) -> bool:
            return bool((step.mask.any(1) != (has_stopped | (not should_mask))).any())

        steps = [self._settled(make_step(trace, request), fits) for trace in traces]
        steps.sort(key=lambda step: (has_other_mask(step), self._gap(step)))
        as_before = [step for step in steps if step.agrees(step.reference | self.found, _GRADIENT)]
        if not gives_all((as_before or steps)[0].actual("logps_grad")):
            return [bug("gradient=partial")]
        if is_clipped and not as_before:  # with its length unknown, too many objectives would fit
            return [bug("gradient=clipped")]
        if self.misses >= _MOST_MISSES and not self.first:  # a hopeless search takes seconds
            steps = []
        for step in as_before or steps:
            [outcome], slots = compare_results(step.but(reference=step.reference | self.found), request)
            if outcome.explained:
                break
        else:
            self.misses += 1
            has_no_kl = options["beta"] and torch.equal(traces[0]["logps"], traces[0]["ref_logps"])
            return [bug("objective=reference" if has_no_kl and self.first else "objective=unnamed")]

        if not self.first and not is_clipped:
            self.first = step.but(reference=step.reference | {"factor": slots["factor"]})
        found = {name: x for name, x in slots.items() if x != step.reference[name] and name != "factor"}
        if self.first and not self.first.agrees(self.first.reference | found, _GRADIENT):
            bugs = [x for x in outcome.findings if x.kind == BUG]
            return bugs or [bug("objective=changes", outcome.causes[0])]
        self.found = found

        findings = [x for x in words.findings(step, slots, _GRADIENT) if x.size]
        if has_other_mask(step):
            flag = f"--{_MASKS_CUT_OFF} {str(not should_mask).lower()}"
            findings.append(
                Finding(_MASKS_CUT_OFF, CONVENTION, f"cut-off completions match with {flag}", 1.0)
            )
            self.other_flags.add(flag)
        # No convention scales the whole gradient, and the job has said what the KL weighs.
        never_right = ["factor"]
        if sum(slots[name] for name in _KL_WEIGHTS) != options["beta"]:
            never_right += _KL_WEIGHTS
        return [replace(x, kind=BUG) if x.id in never_right else x for x in findings]

    def _expected(self, step: Step) -> Tensor:
        return step.expected(step.reference | self.found, "logps_grad").value

    def _gap(self, step: Step) -> float:
        return float((self._expected(step) - step.actual("logps_grad")).abs().sum())

    def _settled(self, step: Step, fits: Callable[[Tensor], bool]) -> Step:
        """With the expected gradient, if it fits. Least squares is inexact where contexts are alike."""
        expected = self._expected(step)
        return step.but(trace=step.trace | {"logps_grad": expected}) if fits(expected) else step

    def as_flags(self) -> str:
        flags = starmap(words.flags_of, self.found.items())
        return " ".join(filter(None, [*flags, *self.other_flags]))
