"""How far rounding may move a right result. We move the inputs by their rounding error, and look."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from plaingrpo.audit.catalogue import Slots
from plaingrpo.audit.formulas import Tokens, edges

# The relative error of a stored value. For the wide types it has room for long sums as well.
ROUNDING = {torch.float64: 1e-12, torch.float32: 2.0**-21, torch.float16: 2.0**-11, torch.bfloat16: 2.0**-8}
OPERATIONS = 4  # about so many roundings lie between the inputs and a result


@dataclass
class Expected:
    """A value, and how far below and above it a right result may lie."""

    value: Tensor
    below: Tensor
    above: Tensor

    def excess(self, actual: Tensor) -> Tensor:
        """Each element's error in tolerances: above 1 is a mismatch."""
        error = actual - self.value
        tolerance = self.above.where(error > 0, self.below)
        excess = (error.abs() / tolerance).where(error != 0, 0).nan_to_num(math.inf)
        return excess.where(self.above.isfinite(), math.inf)  # an endless tolerance must not pass everything


class Term(NamedTuple):
    """The policy term or the KL term, before any weight. Both are [N, T], and 0 outside the mask."""

    values: Tensor
    gradient: Tensor  # of their sum, with respect to logps


class Bounds(NamedTuple):
    """What rounding may do to a term."""

    sums: Tensor  # [N]: how far its sum over a completion may move
    gradient: Expected


# A term at other tokens, and with the advantages moved down (-1) or up (1) by their own tolerance.
_TermAt = Callable[[Tokens, int], Term]


def policy_bounds(term_at: _TermAt, t: Tokens, error: float, ratio: Tensor, A: Tensor, s: Slots) -> Bounds:
    """A ratio within rounding of the clip's edge may count as clipped or as not clipped."""
    # There the two terms of the minimum may even round to a tie, and autograd gives each half the gradient.
    slack = _slack(t, t.old, error)
    low, high = edges(s)
    is_at_edge = ((ratio / low - 1).abs() <= slack) | ((ratio / high - 1).abs() <= slack)
    return _bounds(term_at, t, error, jump=(ratio * A / 2).abs().where(is_at_edge, 0))


def kl_bounds(term_at: _TermAt, t: Tokens, error: float) -> Bounds:
    """The parts of e^u - u - 1 nearly cancel, so its error follows them and not the result."""
    u = t.ref - t.logps
    parts = (u.exp() + u.abs() + 1) * (t.logps - t.old).exp().clamp(min=1)
    return _bounds(term_at, t, error, parts=parts.where(t.mask, 0))


def _slack(t: Tokens, other: Tensor, error: float) -> Tensor:
    """How far rounding may move logps - other, [N, T]. If the two are one array, it cannot."""
    if torch.equal(other[t.mask], t.logps[t.mask]):
        return torch.zeros_like(other)
    return error * (t.logps.abs() + other.abs() + OPERATIONS)


def _bounds(term_at: _TermAt, t: Tokens, error: float, jump: Any = 0, parts: Any = 0) -> Bounds:
    """The gradient may also `jump` by so much, and the term is a sum of `parts` that are so large."""
    old_slack = _slack(t, t.old, error)
    sampler_slack = _slack(t, t.sampler, error)
    ref_slack = error * (t.logps.abs() + t.ref.abs())
    terms = [term_at(t, 0)]
    for ratio_sign, other_sign in product((-1, 1), repeat=2):
        moved = t._replace(
            old=t.old + ratio_sign * old_slack,
            sampler=t.sampler - ratio_sign * sampler_slack,
            ref=t.ref + other_sign * ref_slack,
        )
        terms.append(term_at(moved, other_sign))
    values = torch.stack([term.values for term in terms])  # [5, N, T], and the first is the unmoved one
    gradients = torch.stack([term.gradient for term in terms])

    own_error = OPERATIONS * error * ((values.abs() + gradients.abs()).amax(0) + parts)
    # A gradient is largest right at the clip's edge, which may lie anywhere between the moved inputs.
    widening = 1 + 2 * old_slack
    below = (gradients[0] - gradients.amin(0) + jump) * widening + own_error
    above = (gradients.amax(0) - gradients[0] + jump) * widening + own_error
    moves = (values - values[0]).abs().amax(0) + own_error
    return Bounds(moves.sum(1), Expected(gradients[0].clone(), below, above))
