"""Bugs that show in the arrays themselves, with no search for an objective."""

import torch
from torch import Tensor

from plaingrpo import UserError
from plaingrpo.audit import formulas
from plaingrpo.audit.catalogue import BUG, Slots
from plaingrpo.audit.figures import share
from plaingrpo.audit.step import Step
from plaingrpo.audit.trace import RESULTS, Trace, first_nan, not_finite
from plaingrpo.audit.verdict import Finding, Outcome, differs
from plaingrpo.console import excerpt

# The mean distance in nats between the sampler's log-probs and the trainer's. Other kernels, a coarser
# precision or weights that are a few updates old explain far less.
_FAR_FROM_SAMPLER = 0.5


def misspelt_outcomes(trace: Trace, unknown: list[str]) -> list[Outcome]:
    """An array that we do not know may be meant as one that is missing, which then goes unchecked."""
    lacking = [name for name in ("rewards", *RESULTS) if name not in trace]
    if not unknown or not lacking:
        return []
    text = f"the trace has {excerpt(', '.join(unknown))}, but no {' or '.join(lacking)}: is a name misspelt?"
    return [differs(lacking[0], Finding("arrays=unknown", BUG, text, 1.0), "is missing")]


def sampler_outcomes(step: Step) -> list[Outcome]:
    """The sampler must have drawn from the old policy, or nearly."""
    t = step.tokens
    gap = (t.sampler - t.old)[t.mask]
    distance = gap.abs().mean()
    if not distance > _FAR_FROM_SAMPLER:
        return []
    text = "the sampler is not the old policy: do they differ in their weights, temperature or tokens?"
    finding = Finding("sampler_logps=far", BUG, text, share(gap, t.old[t.mask]))
    return [differs("sampler_logps", finding, f"are {distance:.2g} nats from the old policy's, on average")]


def padding_outcomes(step: Step, objective: Slots) -> list[Outcome]:
    """No token outside the mask may have a gradient, unless a finding on the mask tells of that already."""
    if "logps_grad" not in step.trace:
        return []
    gradient = step.trace["logps_grad"].double()
    stray = gradient.masked_fill(step.mask | formulas.mask_of(objective["mask"], step.mask), 0)
    if not stray.any():
        return []
    text = "tokens outside the mask have a gradient, so padding is trained on"
    finding = Finding("logps_grad=padding", BUG, text, share(-stray, gradient))
    return [differs("logps_grad", finding, f"is not 0 outside the mask, first in {_first(stray.any(1))}")]


def mask_outcomes(trace: Trace, stop_ids: list[int]) -> list[Outcome]:
    """The mask must end with the first stop token."""
    if "completion_ids" not in trace:
        raise UserError("a stop id is checked against the array completion_ids, which the trace lacks")
    mask = trace["completion_mask"]
    is_last = mask & (mask.cumsum(1) == mask.sum(1, keepdim=True))
    is_stop = torch.isin(trace["completion_ids"].long(), torch.tensor(stop_ids))
    follows_stop = torch.nn.functional.pad(is_stop, (1, -1))
    precedes_stop = torch.nn.functional.pad(is_stop, (-1, 1))
    too_short = (is_last & ~is_stop & precedes_stop).any(1)
    too_long = (is_last & is_stop & follows_stop).any(1)
    bugs = [
        ("stop_token=masked", too_short, "the stop token is masked out, so stopping is never trained"),
        ("stop_token=repeated", too_long, "the mask runs on past the stop token"),
    ]
    outcomes = []
    for name, is_wrong, text in bugs:
        if is_wrong.any():
            place = f"first in {_first(is_wrong)}"
            finding = Finding(name, BUG, f"{text}: {place}", float(is_wrong.double().mean()))
            outcomes.append(differs("completion_mask", finding, "does not end at the stop token"))
    return outcomes


def _first(is_so: Tensor) -> str:
    return f"completion {int(is_so.byte().argmax())}"


def pooled_gradient(step: Step) -> Finding | None:
    """If log-probs are summed over the whole batch before the ratio is taken, all get one gradient."""
    gradient = step.actual("logps_grad")[step.mask]
    A = step.trained_on(step.reference)[0].expand_as(step.mask)[step.mask]
    if not gradient.any() or not A.min() < 0 < A.max():
        return None
    if gradient.max() - gradient.min() > 8 * step.error * gradient.abs().max():
        return None
    text = "every token has the same gradient, whatever its advantage: is the batch summed too early?"
    return Finding("rows=pooled", BUG, text, 1.0)


def nan_from_ties(trace: Trace) -> Outcome | None:
    """If the first array of results that has a NaN has it in tied groups alone."""
    stage = first_nan(trace, ("advantages", "logps_grad"))
    if not stage or "rewards" not in trace:
        return None
    is_broken = not_finite(trace, stage).view(len(trace["group"]), -1).any(1)
    is_tied = formulas.is_tied(trace["rewards"], trace["group"]) & ~trace["rewards"].isnan()
    return tied_group_gives_nan(stage, trace["rewards"], is_broken) if is_tied[is_broken].all() else None


def tied_group_gives_nan(stage: str, rewards: Tensor, is_member: Tensor) -> Outcome:
    """`is_member` [N] marks the completions of that group."""
    text = (
        f"a tied group gives NaN: in the group of {_first(is_member)} all rewards equal "
        f"{float(rewards[is_member][0]):g}, so 0 is divided by 0. Add an epsilon to the divisor, "
        "as in std + 1e-4"
    )
    return differs(stage, Finding("tied_groups=nan", BUG, text, 1.0), "NaN in a tied group")
