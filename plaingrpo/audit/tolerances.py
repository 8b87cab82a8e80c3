"""How far rounding may move a right result. We move the inputs by their rounding error, and look."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from plaingrpo.audit.formulas import Tokens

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

    def times(self, factor: Tensor) -> "Expected":
        below = self.below.where(factor >= 0, self.above)
        above = self.above.where(factor >= 0, self.below)
        return Expected(self.value * factor, below * factor.abs(), above * factor.abs())

    def plus(self, other: "Expected") -> "Expected":
        return Expected(self.value + other.value, self.below + other.below, self.above + other.above)


class Term(NamedTuple):
    """The policy term or the KL term, before any weight. Both are [N, T], and 0 outside the mask."""

    values: Tensor
    gradient: Tensor  # of their sum, with respect to logps


class Bounds(NamedTuple):
    """What rounding may do to a term."""

    sums: Tensor  # [N]: how far its sum over a completion may move
    gradient: Expected


class _Spread(NamedTuple):
    """The furthest that a term went when its inputs moved. All are [N, T]."""

    values: Tensor
    below: Tensor  # of the gradient
    above: Tensor
    size: Tensor  # of the term and its gradient, which their own rounding follows


# A term at other tokens, and with the advantages moved down (-1) or up (1) by their own tolerance.
_TermAt = Callable[[Tokens, int], Term]


def policy_bounds(
    term: Term,
    term_at: _TermAt,
    t: Tokens,
    error: float,
    ratio: Tensor,
    A: Tensor,
    edges: tuple[float, float],
) -> Bounds:
    """A ratio within rounding of the clip's edge may count as clipped or as not clipped."""
    spread = _spread(term, term_at, t, error)
    # There the two terms of the minimum may even round to a tie, and autograd gives each half the gradient.
    slack = _slack(t, t.old, error)
    low, high = edges
    is_at_edge = ((ratio / low - 1).abs() <= slack) | ((ratio / high - 1).abs() <= slack)
    half = (ratio * A / 2).abs().where(is_at_edge, 0)
    return _bounds(term, spread._replace(below=spread.below + half, above=spread.above + half), t, error)


def kl_bounds(term: Term, term_at: _TermAt, t: Tokens, error: float) -> Bounds:
    """The parts of e^u - u - 1 nearly cancel, so its error follows them and not the result."""
    spread = _spread(term, term_at, t, error)
    u = (t.ref - t.logps).where(t.mask, 0)
    ratio = (t.logps - t.old).where(t.mask, 0).exp()
    parts = (u.exp() + u.abs() + 1) * ratio.clamp(min=1)
    return _bounds(term, spread._replace(size=spread.size + parts.where(t.mask, 0)), t, error)


def _slack(t: Tokens, other: Tensor, error: float) -> Tensor:
    """How far rounding may move logps - other, [N, T]. If the two are one array, it cannot."""
    if torch.equal(other[t.mask], t.logps[t.mask]):
        return torch.zeros_like(other)
    return error * (t.logps.abs() + other.abs() + OPERATIONS)


def _spread(term: Term, term_at: _TermAt, t: Tokens, error: float) -> _Spread:
    old_slack = _slack(t, t.old, error)
    sampler_slack = _slack(t, t.sampler, error)
    ref_slack = error * (t.logps.abs() + t.ref.abs())
    zeros = torch.zeros_like(term.values)
    spread = _Spread(zeros, zeros, zeros, size=term.values.abs() + term.gradient.abs())
    for ratio_sign, other_sign in product((-1, 1), repeat=2):
        moved_tokens = t._replace(
            old=t.old + ratio_sign * old_slack,
            sampler=t.sampler - ratio_sign * sampler_slack,
            ref=t.ref + other_sign * ref_slack,
        )
        moved = term_at(moved_tokens, other_sign)
        spread = _Spread(
            values=spread.values.maximum((moved.values - term.values).abs()),
            below=spread.below.maximum(term.gradient - moved.gradient),
            above=spread.above.maximum(moved.gradient - term.gradient),
            size=spread.size.maximum(moved.values.abs() + moved.gradient.abs()),
        )
    return spread


def _bounds(term: Term, spread: _Spread, t: Tokens, error: float) -> Bounds:
    own_error = OPERATIONS * error * spread.size
    # A gradient is largest right at the clip's edge, which may lie anywhere between the moved inputs.
    widening = 1 + 2 * _slack(t, t.old, error)
    gradient = Expected(
        term.gradient, spread.below * widening + own_error, spread.above * widening + own_error
    )
    return Bounds((spread.values + own_error).sum(1), gradient)
