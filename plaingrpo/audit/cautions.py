"""What a verdict does not cover, and what a passing trace should still hear."""

from collections.abc import Iterator

import torch

from plaingrpo.audit import formulas
from plaingrpo.audit.catalogue import Slots
from plaingrpo.audit.request import Request
from plaingrpo.audit.step import Step
from plaingrpo.config.presets import PRESET_NOTES
from plaingrpo.console import excerpt


def of_the_objective(step: Step, request: Request, objective: Slots) -> Iterator[str]:
    """`objective` is the one that explains the trace, as far as one does."""
    cfg = request.cfg
    if cfg.like in PRESET_NOTES:
        yield PRESET_NOTES[cfg.like]
    if request.allows_either_side_of_the_filter and not objective["drop_tied_groups"]:
        yield (
            f"--like {cfg.like} drops tied groups before the loss, and this step counts them. It is taken as "
            "recorded without that filter; to require the filter, give --drop_tied_groups."
        )
    if objective["policy"] == "reinforce":
        yield (
            "plain REINFORCE is only right on fresh samples, where π is π_old. "
            "To take a second update on a batch, you need the ratio and its clip."
        )
    if cfg.mask_truncated_completions:
        yield "completion_mask is taken as given: it must already be 0 on truncated completions."


def of_unchecked_arrays(step: Step, request: Request, unknown: list[str], has_stop_id: bool) -> Iterator[str]:
    trace = step.trace
    if unknown:
        names = excerpt(", ".join(unknown), 200)
        yield f"these arrays are not part of a trace, and were not checked: {names}"
    has_idle_ids = "completion_ids" in trace and not has_stop_id
    if not request.cfg.model and (request.cfg.temperature != 1 or has_idle_ids):
        yield "without --model, logps are taken as given: token ids and the temperature are not checked."
    if "rewards" not in trace:
        yield "without rewards, the advantages are taken as given."


def of_a_weak_trace(step: Step, objective: Slots) -> Iterator[str]:
    """The branches that the trace's inputs do not reach."""
    t = step.tokens
    if "loss" not in step.trace and "logps_grad" not in step.trace:
        return
    ratio = step.ratio(objective)[t.mask]
    low, high = formulas.edges(objective)
    clips = objective["policy"] == "clip" and objective["ratio"] != "ignored"
    if step.is_on_policy:
        yield "weak trace: the ratio is 1 everywhere, so the ratio and clipping are not tested."
    elif clips and ((low < ratio) & (ratio < high)).all():
        yield "weak trace: no ratio leaves the clipping range, so clipping is not tested."
    if len(t.mask.sum(1).unique()) == 1:
        yield "weak trace: all completions have equal lengths, so the normalisers cannot be told apart."
    if objective["beta"] and torch.equal(t.logps[t.mask], t.ref[t.mask]):
        yield "weak trace: the policy equals the reference, so the KL term is not tested."
    if "logps_grad" not in step.trace:
        yield "weak trace: without logps_grad, a right loss with a wrong gradient would pass."
