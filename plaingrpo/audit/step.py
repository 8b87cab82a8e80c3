"""What a trace's results should be under an objective, in float64. A result is also called a stage."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache, partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from plaingrpo.audit import formulas
from plaingrpo.audit.catalogue import ADVANTAGE, KL, POLICY, Slots
from plaingrpo.audit.formulas import Tokens
from plaingrpo.audit.tolerances import OPERATIONS, ROUNDING, Bounds, Expected, Term, kl_bounds, policy_bounds
from plaingrpo.audit.trace import Trace

# The slots that each piece depends on.
_OF_ADVANTAGES = [*ADVANTAGE, "kl_cap", "drop_tied_groups"]
_OF_POLICY = [*_OF_ADVANTAGES, *POLICY, "mask"]
_OF_KL = [*KL, "mask", "use_sampler_logps", "ratio", "importance_sampling_level"]

_CACHED_ELEMENTS = 2**22  # bounds the memory of each cache
_CACHED_RESULTS = 128
_Result = TypeVar("_Result")


@dataclass
class Step:
    """One trace, and the objective that it is held to.

    With a `subset`, the terms and the gradient are those of these completions alone. Advantages and
    normalisers always come from all of them.
    """

    trace: Trace
    reference: Slots
    max_length: int
    precision: torch.dtype
    subset: list[int] | slice = field(default_factory=lambda: slice(None))

    def __post_init__(self) -> None:
        self.all_tokens = _tokens(self.trace)
        self.tokens = Tokens(*(x[self.subset] for x in self.all_tokens))
        self.mask = self.tokens.mask
        self.has_token_advantages = "advantages" in self.trace and self.trace["advantages"].dim() == 2
        self.error = self.error_of("logps", "old_logps", "ref_logps", "advantages", "loss", "logps_grad")

        # A search changes few slots at a time, so most calls repeat.
        self.advantages = self._cached(self._advantages, _OF_ADVANTAGES)
        self.policy = self._cached(lambda slots: self._policy_at(slots, self.tokens), _OF_POLICY)
        self.kl = self._cached(lambda slots: self._kl_at(slots, self.tokens), _OF_KL)
        self._policy_bounds = self._cached(self._find_policy_bounds, _OF_POLICY)
        self._kl_bounds = self._cached(self._find_kl_bounds, _OF_KL)
        self.weights = cache(self._weights)

    def _cached(self, function: Callable[[Slots], _Result], names: list[str]) -> Callable[[Slots], _Result]:
        """The function, remembered by the values of these slots alone."""
        size = min(_CACHED_RESULTS, _CACHED_ELEMENTS // self.mask.numel())

        @lru_cache(max(2, size))
        def of_values(*values: Any) -> _Result:
            return function(self.reference | dict(zip(names, values, strict=True)))

        return lambda slots: of_values(*[slots[name] for name in names])

    def but(self, **changes: Any) -> "Step":
        """A step like this one, with other arguments."""
        return replace(self, **changes)

    def error_of(self, *names: str) -> float:
        """The relative rounding error of the coarsest of these arrays."""
        dtypes = [self.trace[name].dtype for name in names if name in self.trace]
        return max(ROUNDING.get(dtype, 0.0) for dtype in [self.precision, *dtypes])

    @cached_property
    def is_tied(self) -> Tensor:
        """[N]: whether a completion's group is tied. Without rewards, whether its advantage is 0."""
        if "rewards" in self.trace:
            return formulas.is_tied(self.trace["rewards"], self.trace["group"])
        A, _ = self.trained_on(self.reference)
        return ~A.any(1)

    @cached_property
    def is_on_policy(self) -> bool:
        t = self.all_tokens
        return torch.equal(t.logps[t.mask], t.old[t.mask])

    # ------------------------------------------------------------------------ comparing

    def actual(self, stage: str) -> Tensor:
        """A result of the trace, with 0 where it does not count."""
        result = self.trace[stage].double()
        if stage == "loss":
            return result
        mask = self.all_tokens.mask
        result = result.where(mask if result.dim() == 2 else mask.any(1), 0)
        return result[self.subset] if stage == "logps_grad" else result

    def expected(self, slots: Slots, stage: str) -> Expected:
        if stage == "advantages":
            return self.advantages(slots)
        if stage == "loss":
            return self._expected_loss(slots)
        return self._expected_gradient(slots)

    def agrees(self, slots: Slots, stages: Iterable[str]) -> bool:
        """Whether every element of these results lies within its tolerance."""
        return all(self.expected(slots, stage).excess(self.actual(stage)).max() <= 1 for stage in stages)

    def _expected_loss(self, slots: Slots) -> Expected:
        moved = torch.zeros(1)
        for weights, bounds in self._weighted_bounds(slots):
            moved = moved + weights.abs() * bounds.sums
        loss = self.loss(slots)
        of_terms = abs(slots["logged_factor"]) * moved.norm()  # a norm, as completions err independently
        of_total = OPERATIONS * self.error * (loss.abs() + self._entropy_bonus(slots).abs())
        return Expected(loss, of_terms + of_total, of_terms + of_total)

    def _expected_gradient(self, slots: Slots) -> Expected:
        stored = torch.finfo(torch.result_type(self.trace["logps_grad"], 1.0))
        zeros = torch.zeros_like(self.tokens.logps)
        underflow = zeros + stored.smallest_normal * stored.eps
        total = Expected(zeros, underflow, underflow)
        for weights, bounds in self._weighted_bounds(slots):
            w = weights[:, None]
            total.value = total.value + w * bounds.gradient.value
            total.below = total.below + w.abs() * bounds.gradient.below.where(w >= 0, bounds.gradient.above)
            total.above = total.above + w.abs() * bounds.gradient.above.where(w >= 0, bounds.gradient.below)
        return total

    def _weighted_bounds(self, slots: Slots) -> list[tuple[Tensor, Bounds]]:
        """The weights [N] and the bounds of each term that is in the loss."""
        policy_weights, kl_weights = self._term_weights(slots)
        terms = []
        if policy_weights.any():
            terms.append((policy_weights, self._policy_bounds(slots)))
        if kl_weights.any():
            terms.append((kl_weights, self._kl_bounds(slots)))
        return terms

    def _find_policy_bounds(self, slots: Slots) -> Bounds:
        A, _ = self.trained_on(slots)
        term_at = partial(self._policy_at, slots)
        return policy_bounds(term_at, self.tokens, self.error, self.ratio(slots), A[self.subset], slots)

    def _find_kl_bounds(self, slots: Slots) -> Bounds:
        return kl_bounds(lambda tokens, _: self._kl_at(slots, tokens), self.tokens, self.error)

    # ------------------------------------------------------------------------ the advantages

    def _advantages(self, slots: Slots) -> Expected:
        t = self.all_tokens
        if "advantages" in self.trace:
            error = self.error_of("rewards", "advantages")
        else:  # they were computed in the dtype of what they led to
            error = self.error_of("rewards", "loss", "logps_grad")
        A, tolerance = formulas.advantages(self.trace, t, slots, error)
        counts = t.mask.any(1)
        if self.has_token_advantages:
            without_kl = A[:, None]
            A = formulas.with_kl(without_kl, t, slots)
            of_sum = OPERATIONS * (A - without_kl).abs().amax(1, keepdim=True)
            of_logps = slots["kl_in_advantages"] * t.old.where(t.mask, 0).norm(dim=1, keepdim=True)
            tolerance = tolerance[:, None] + self.error * (of_sum + of_logps)
            counts = t.mask
        A = A.where(counts, 0)
        return Expected(A, tolerance.expand_as(A), tolerance.expand_as(A))

    def trained_on(self, slots: Slots) -> tuple[Tensor, Tensor]:
        """The advantages in the loss, [N, 1] or [N, T], and their tolerance.

        They are the trace's own if it has them, so that each stage's differences are found by themselves.
        """
        if "advantages" in self.trace:
            A = self.actual("advantages")
            tolerance = self.error_of("advantages") * A.abs()
        else:
            A = self.advantages(slots).value
            tolerance = self.advantages(slots).above
        if self.has_token_advantages:
            return A, tolerance
        return formulas.with_kl(A[:, None], self.all_tokens, slots), tolerance[:, None]

    # ------------------------------------------------------------------------ the loss

    def ratio(self, slots: Slots) -> Tensor:
        return formulas.ratio_of(self.tokens, slots)

    def _policy_at(self, slots: Slots, tokens: Tokens, shift: int = 0) -> Term:
        """`shift` moves the advantages by so many of their tolerances."""
        A, tolerance = self.trained_on(slots)
        advantages = formulas.broadcast(A + shift * tolerance, slots["broadcast"])

        def term(t: Tokens) -> Tensor:
            return torch.stack([formulas.policy(t, A[self.subset], slots)[0] for A in advantages]).sum(0)

        return self._differentiated(term, tokens, slots["mask"])

    def _kl_at(self, slots: Slots, tokens: Tokens) -> Term:
        return self._differentiated(lambda t: formulas.kl(t, slots), tokens, slots["mask"])

    def _differentiated(self, term: Callable[[Tokens], Tensor], tokens: Tokens, mask_name: str) -> Term:
        mask = formulas.mask_of(mask_name, tokens.mask)
        with torch.enable_grad():
            logps = tokens.logps.clone().requires_grad_()
            values = term(tokens._replace(logps=logps, mask=mask)).where(mask, 0)
            [gradient] = torch.autograd.grad(values.sum(), logps)
        return Term(values.detach(), gradient.where(self.mask, 0))

    def _weights(self, normalizer: str, mask_name: str, drops_ties: bool) -> Tensor:
        """The weight of each completion's tokens, [N]."""
        mask = self.all_tokens.mask
        if not mask_name.endswith(("_only", "luspo")):  # those normalise by the right mask
            mask = formulas.mask_of(mask_name, mask)
        A, _ = self.trained_on(self.reference)
        kept = ~self.is_tied if drops_ties else torch.ones(len(mask), dtype=torch.bool)
        ids = {name: x[kept] for name, x in self.trace.items() if name in ("group", "micro_batch")}
        weights = torch.zeros(len(mask), dtype=torch.float64)
        if kept.any():
            weights[kept] = formulas.weights(normalizer, ids, mask[kept], A[kept], self.max_length)
        return weights[self.subset]

    def _weights_under(self, slots: Slots, normalizer: str) -> Tensor:
        return self.weights(normalizer, slots["mask"], slots["drop_tied_groups"])

    def _term_weights(self, slots: Slots) -> tuple[Tensor, Tensor]:
        """What multiplies each completion's policy term, and its KL term. Both are [N]."""
        of_policy = self._weights_under(slots, slots["normalizer"])
        of_kl = self._weights_under(slots, slots["kl_normalizer"] or slots["normalizer"])
        beta = slots["beta"] if slots["kl_sign"] == "added" else -slots["beta"]
        return slots["factor"] * of_policy, slots["factor"] * beta * of_kl

    def _entropy_bonus(self, slots: Slots) -> Tensor:
        if not slots["entropy_coef"]:
            return torch.zeros(())
        normalizer = slots["normalizer"] if slots["entropy_mean"] == "policy" else "token"
        sums = self.trace["entropy"].double()[self.subset].where(self.mask, 0).sum(1)
        mean = self._weights_under(slots, normalizer) @ sums
        return slots["factor"] * slots["entropy_coef"] * mean

    def loss(self, slots: Slots) -> Tensor:
        policy_weights, kl_weights = self._term_weights(slots)
        loss = policy_weights @ self.policy(slots).values.sum(1)
        if slots["beta"]:
            loss = loss + kl_weights @ self.kl(slots).values.sum(1)
        return (loss - self._entropy_bonus(slots)) * slots["logged_factor"]


def _tokens(trace: Trace) -> Tokens:
    """A missing array gets the stand-in that changes nothing."""

    def finite(x: Tensor) -> Tensor:  # other junk outside the mask stays: a wrong mask may have let it in
        return x.double().nan_to_num(0, 0, 0)

    logps = trace["logps"]
    old = trace.get("old_logps", logps)
    ref = trace.get("ref_logps", logps)
    sampler = trace.get("sampler_logps", old)
    return Tokens(finite(logps), finite(old), finite(ref), finite(sampler), trace["completion_mask"])
