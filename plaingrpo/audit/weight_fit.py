"""Names a trace's normalisers, its beta and any constant factor, once its terms are known.

A completion's gradient is  a W P + b V K.  P and K are the gradients of the policy term and the KL term, and
W and V are their normalisers' weights. For each pair of normalisers, least squares gives a and b.
Then a is the constant factor, which should be 1, and b / a is beta.
"""

import math
from collections.abc import Iterator
from functools import cache
from itertools import islice, product
from typing import NamedTuple

import torch
from torch import Tensor

from plaingrpo.audit import formulas
from plaingrpo.audit.catalogue import Slots
from plaingrpo.audit.figures import decimals, whole_factor
from plaingrpo.audit.search import AS_GOOD
from plaingrpo.audit.step import Step

_FLOAT64_NOISE = 1e-14  # in a cost, which is a squared residual as a share of the squared gradient
_TRIMMING_ROUNDS = 4
_FEW_VALUES = 8  # any factor or beta would fit a gradient with so few different values
_LENGTH_ERROR = 0.2  # a length is read off a factor only if rounding moves it by less than this


class _Pairs(NamedTuple):
    """Every pair of normalisers that may have made the trace."""

    names: list[tuple[str, str | None]]  # of the policy term and of the KL term, where None is the same
    weights: Tensor  # [3, pairs, N]: W, V, and 1 for the trace's own gradient
    products: Tensor  # [3, 3, pairs, N]: of each two of those


class _Fit(NamedTuple):
    """The least-squares solution for every pair."""

    x: Tensor  # [pairs, 3]: (a, b, -1)
    M: Tensor  # [pairs, 3, 3]: the cost of any such x is x M x
    best: int  # the pair with the least cost
    residual: Tensor  # [N, T]: what that pair leaves of the gradient


def _cost(x: Tensor, M: Tensor) -> Tensor:
    return (x[..., None] * M * x[..., None, :]).sum((-1, -2))


class WeightFit:
    """Each method takes an objective, keeps its terms, and looks for the weights."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self._gradient = step.actual("logps_grad")
        self._size = float(self._gradient.norm()) or 1.0
        self._has_many_values = len(self._gradient.unique()) > _FEW_VALUES
        self._cached_pairs = cache(self._list_pairs)
        self.noise = max(_FLOAT64_NOISE, step.error**2)  # the cost that rounding alone may cause

    def residual(self, slots: Slots) -> Tensor:
        """What the best weights leave of the gradient, [N, T], as a share of its size."""
        return self._fit(slots).residual / self._size

    def agrees(self, slots: Slots) -> bool:
        """Whether some normaliser makes these terms give the trace's gradient."""
        if self._step.agrees(self.fitted(slots), ["logps_grad"]):
            return True
        return any(self._step.agrees(named, ["logps_grad"]) for named in islice(self.named(slots), 2))

    def fitted(self, slots: Slots) -> Slots:
        """The objective with the weights that fit best, however odd their numbers."""
        fit = self._trimmed_fit(slots)
        a, b, _ = fit.x[fit.best].tolist()
        return self._with_weights(slots, fit.best, factor=a, beta=b / a if a else 0.0)

    def named(self, slots: Slots, scalable: tuple[str, ...] = ()) -> Iterator[Slots]:
        """The objective with each plausible choice of weights that fits about as well as the best.

        With a free factor, many normalisers are the same. So one is allowed only where no normaliser fits
        without, and only on the usual ones and those in `scalable`.
        """
        found = self._as_good_as_the_best(slots)
        usual = (self._step.reference["normalizer"], "token", "sequence")
        exact = [s for s in found if s["factor"] == 1]
        scaled = [s for s in found if s["normalizer"] in usual]
        yield from exact or scaled
        if not exact:
            yield from (s for s in found if s["normalizer"] in scalable)
        has_whole_factor = any(s["factor"] == whole_factor(s["factor"]) for s in scaled)
        yield from self._with_untold_length(found, has_whole_factor)

    def _with_untold_length(self, found: list[Slots], has_whole_factor: bool) -> Iterator[Slots]:
        """A sum over tokens with a factor 1 / L is Dr. GRPO's normaliser, with max_completion_length L."""
        mask = self._step.all_tokens.mask
        for slots in found:
            if slots["normalizer"] != "sum" or slots["factor"] <= 0:
                continue
            length = round(1 / slots["factor"])
            is_possible = mask.sum(1).max() <= length
            is_measurable = length * self._step.error < _LENGTH_ERROR
            # A whole factor on another normaliser may give some length by chance, but hardly a usual one.
            is_usual = length == mask.shape[1] or length.bit_count() == 1  # the width, or a power of two
            if is_possible and is_measurable and (is_usual or not has_whole_factor):
                yield slots | {"normalizer": f"constant {length}", "factor": 1.0}

    def _as_good_as_the_best(self, slots: Slots) -> list[Slots]:
        fit = self._trimmed_fit(slots)
        costs = _cost(fit.x, fit.M)
        bar = AS_GOOD * max(0, float(costs[fit.best])) + self.noise
        found = []
        for pair in (costs <= bar).nonzero()[:, 0].tolist():
            _, kl_normalizer = self._pairs(slots).names[pair]
            numbers = self._plain_numbers(fit.x[pair], fit.M[pair], bar)
            if kl_normalizer != self._step.reference["kl_normalizer"]:  # at beta 0 it would mean nothing
                numbers = [(factor, beta) for factor, beta in numbers if beta]
            found += [self._with_weights(slots, pair, factor, beta) for factor, beta in numbers[:2]]
        return found

    def _plain_numbers(self, x: Tensor, M: Tensor, bar: float) -> list[tuple[float, float]]:
        """The plainest factor that costs no more than `bar`, with each beta that does, the plainest first."""
        a, b, _ = x.tolist()
        fitted_beta = b / a if abs(a) > 1e-9 else 0.0
        factors = [1.0, whole_factor(a)]
        betas = [self._step.reference["beta"], 0.0, *decimals(fitted_beta)]
        if self._has_many_values:
            factors.append(a)
            betas.append(fitted_beta)
        tried = list(dict.fromkeys(product(factors, betas)))
        xs = torch.tensor([[factor, factor * beta, -1] for factor, beta in tried], dtype=torch.float64)
        good = [numbers for numbers, cost in zip(tried, _cost(xs, M).tolist(), strict=True) if cost <= bar]
        return [(factor, beta) for factor, beta in good if factor == good[0][0]]

    def _with_weights(self, slots: Slots, pair: int, factor: float, beta: float) -> Slots:
        normalizer, kl_normalizer = self._pairs(slots).names[pair]
        return slots | {
            "normalizer": normalizer,
            "kl_normalizer": kl_normalizer,
            "factor": factor,
            "beta": abs(beta),
            "kl_sign": "subtracted" if beta < 0 else "added",
        }

    # ------------------------------------------------------------------------ least squares

    def _pairs(self, slots: Slots) -> _Pairs:
        return self._cached_pairs(slots["mask"], slots["drop_tied_groups"])

    def _list_pairs(self, mask: str, drops_ties: bool) -> _Pairs:
        """The reference's come first, since the first of several equal fits wins."""
        step = self._step
        constant = f"constant {step.max_length}"
        of_policy = formulas.normalizers(step.trace, mask)
        if mask != "luspo":
            of_policy = [step.reference["normalizer"], constant, *of_policy]
        of_kl = [step.reference["kl_normalizer"]]
        if "ref_logps" in step.trace:
            of_kl += [None, "token", "sequence", "sum", constant]
        names = list(dict.fromkeys(product(of_policy, of_kl)))
        W = torch.stack([step.weights(policy, mask, drops_ties) for policy, _ in names])
        V = torch.stack([step.weights(kl or policy, mask, drops_ties) for policy, kl in names])
        weights = torch.stack([W, V, torch.ones_like(W)])
        return _Pairs(names, weights, weights[:, None] * weights)

    def _gradients(self, slots: Slots) -> Tensor:
        """P, K and the trace's gradient: [3, N, T]."""
        P = self._step.policy(slots).gradient
        K = self._step.kl(slots).gradient if "ref_logps" in self._step.trace else torch.zeros_like(P)
        return torch.stack([P, K, self._gradient])

    def _fit(self, slots: Slots, kept: Tensor | None = None) -> _Fit:
        """`kept` [N, T] says which tokens count."""
        pairs = self._pairs(slots)
        gradients = self._gradients(slots)
        counted = gradients if kept is None else gradients * kept
        # A completion's tokens share their weights, so the sums over tokens are taken once for all pairs.
        sums = (counted[:, None] * counted).sum(3, keepdim=True).nan_to_num(0, 0, 0)  # [3, 3, N, 1]
        M = (pairs.products @ sums)[..., 0].permute(2, 0, 1)  # [pairs, 3, 3]
        x = self._solve(M)
        M = M / self._size**2

        costs = _cost(x, M).nan_to_num(math.inf)
        is_least = costs <= costs.min().clamp(min=0) * 1.001 + 1e-15  # but for rounding
        best = int(is_least.byte().argmax())  # the first of those
        a, b, _ = x[best]
        W, V, _ = pairs.weights[:, best, :, None]
        P, K, _ = gradients
        return _Fit(x, M, best, residual=self._gradient - a * W * P - b * V * K)

    def _solve(self, M: Tensor) -> Tensor:
        """For each pair, the x = (a, b, -1) with the least x M x."""
        left = M[:, :2, :2]
        right = M[:, :2, 2]
        # Where the terms cannot tell, a faint pull decides for the reference's own factor and beta.
        pull = torch.diag_embed(_FLOAT64_NOISE * left.diagonal(dim1=1, dim2=2) + 1e-150)
        reference = torch.tensor([1.0, self._step.reference["beta"]], dtype=torch.float64)
        solution, _ = torch.linalg.solve_ex(left + pull, right + pull @ reference)
        return torch.nn.functional.pad(solution.nan_to_num(0, 0, 0), (0, 1), value=-1)

    def _trimmed_fit(self, slots: Slots) -> _Fit:
        """The fit without the tokens that fit worst: one at the clip's edge may be on its other side."""
        fit = self._fit(slots)
        has_gradient = self._gradient != 0
        if not has_gradient.any():
            return fit
        rounding = 8 * self._step.error * self._gradient.abs()
        for _ in range(_TRIMMING_ROUNDS):
            misses = fit.residual[has_gradient].abs()
            upper_quartile = misses.kthvalue(math.ceil(0.75 * len(misses))).values
            kept = fit.residual.abs() <= 2 * upper_quartile + rounding
            if kept.all():
                break
            fit = self._fit(slots, kept)
        return fit
