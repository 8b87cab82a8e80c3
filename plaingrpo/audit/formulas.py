"""Computes an objective from its slots, with the functions that grpo.py trains with.

A bug mostly changes what goes into those functions, so that few formulas are written a second time.
"""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from plaingrpo import Tensors, grpo, variants
from plaingrpo.audit.catalogue import TRAINED_NORMALIZERS, Slots
from plaingrpo.audit.trace import Trace
from plaingrpo.program import SHIPPED


class Tokens(NamedTuple):
    """A trace's log-probs in float64, and its mask. Each is [N, T]."""

    logps: Tensor
    old: Tensor
    ref: Tensor
    sampler: Tensor
    mask: Tensor


def _options(slots: Slots, **changes: Any) -> Any:
    """Stands in for a Config, which would take too long to check thousands of times."""
    renamed = {
        "loss_type": slots["policy"],
        "vllm_importance_sampling_correction": slots["correction"] != "none",
        "vllm_importance_sampling_mode": slots["correction"],
        "kl_in": "loss",
        "normalizer_in_use": "token",  # the weights are applied elsewhere
        "kl_normalizer": None,
        "program": SHIPPED,
        "dtype": "float64",
    }
    return SimpleNamespace(**slots | renamed | changes)


def sum_by(ids: Tensor, values: Tensor) -> Tensor:
    """For each completion, the sum of the values of all completions that have its id."""
    sums = values.new_zeros(int(ids.max()) + 1, *values.shape[1:])
    return sums.index_add(0, ids, values)[ids]


# ---------------------------------------------------------------------------- the advantage

_FLOAT32_ERROR = 2.0**-21
_USUAL_EPSILON = 1e-4


def is_tied(rewards: Tensor, group: Tensor) -> Tensor:
    """[N]: whether a completion's group has no two rewards that differ."""
    centred, _, _ = variants.group_statistics(rewards.double(), group, "sample")
    return sum_by(group, centred.abs()) == 0


def advantages(trace: Trace, t: Tokens, s: Slots, error: float) -> tuple[Tensor, Tensor]:
    """Advantages [N], and how far each may move if values have this relative rounding error."""
    rewards = _rewards(trace, t, s)
    R = rewards.nan_to_num(0)
    group = _grouping(trace["group"], s["grouping"])
    peers = torch.zeros_like(group) if s["scale_rewards"] == "batch" else group  # those that share a std
    _, std, n = variants.group_statistics(rewards, peers, s["std_type"])

    baseline = "mean" if s["baseline"] == "none" else s["baseline"]
    centred = grpo.advantages(rewards, group, "none", baseline)
    divisor = _divisor(std, sum_by(peers, R) / n.clamp(min=1), s)
    if s["baseline"] == "none":
        A = R / divisor
    elif s["scaling"] in ("root", "variance", "mean"):
        A = centred / divisor
    elif s["scaling"] == "mean_only":
        A = R - (R - centred) / divisor
    else:
        A = grpo.advantages(rewards, group, s["scale_rewards"], baseline, s["std_type"], s["std_epsilon"])
        if s["scaling"] == "negated":
            A = -A

    alone = sum_by(group, torch.ones(len(group))) == 1
    tied = sum_by(group, centred.abs()) == 0
    if s["lone_group"] == "reward":
        A = A.where(~alone, R if s["scale_rewards"] == "none" else R / (1 + s["std_epsilon"]))
    if s["tied_groups"] == "rounded":
        # Their error depends on the order of their sum, so we take any advantage that the group shares.
        theirs = trace["advantages"].double()
        is_shared = (sum_by(group, theirs) / n).isclose(theirs)
        can_round = R * 1024 % 1 != 0  # a sum of multiples of 1/1024 is exact
        A = theirs.where(tied & ~alone & can_round & is_shared, A)

    # A small divisor magnifies the rounding of the rewards and their mean. A mean of equal values is added
    # up in float32 at least, and may leave no more noise than the usual epsilon lets through.
    largest = torch.zeros_like(R).scatter_reduce(0, peers, R.abs(), "amax")[peers]
    divisor = divisor.abs()
    divisor = divisor.where(std > 0, divisor.clamp(min=_USUAL_EPSILON).where(tied, 1))
    errors = torch.full_like(A, error).masked_fill(tied, min(error, _FLOAT32_ERROR))
    tolerance = errors * (2 + A.abs() / 2) * largest / divisor
    if s["whiten_advantages"]:
        counts = ~rewards.isnan() & ~tied if s["drop_tied_groups"] else ~rewards.isnan()
        white = variants.whiten(A, t.mask.sum(1) * counts, _options(s))
        stretch = white.abs().max() / A.abs().max().clamp(min=_USUAL_EPSILON)
        tolerance = (tolerance + tolerance.max()) * stretch
        A = white
    return A, tolerance + 3 * error * A.abs()


def _rewards(trace: Trace, t: Tokens, s: Slots) -> Tensor:
    """The rewards [N] that the advantages are made from. NaN counts in no group."""
    rewards = trace["rewards"].double()
    if s["unscored"] != "left_out":
        rewards = rewards.nan_to_num(float(s["unscored"]))
    if s["masked_rows"] == "left_out":
        rewards = rewards.where(t.mask.any(1), math.nan)
    if s["kl_in_rewards"]:
        rewards = rewards - s["kl_in_rewards"] * (t.old - t.ref).where(t.mask, 0).sum(1)
    return rewards


def _grouping(ids: Tensor, name: str) -> Tensor:
    position = torch.arange(len(ids))
    groups = int(ids.max()) + 1
    if name == "runs":
        return position * groups // len(ids)
    if name == "tiled":
        return position % groups
    return torch.zeros_like(ids) if name == "batch" else ids


def _divisor(std: Tensor, mean: Tensor, s: Slots) -> Tensor:
    epsilon: float = s["std_epsilon"]
    if s["scale_rewards"] == "none":
        return torch.ones_like(std)
    divisors = {"mean": mean + epsilon, "root": (std**2 + epsilon).sqrt(), "variance": std**2 + epsilon}
    divisor = divisors.get(s["scaling"], std + epsilon)
    return divisor.where(divisor != 0, 1)


def with_kl(A: Tensor, t: Tokens, s: Slots) -> Tensor:
    """Advantages [N, 1] as they are, or [N, T] if the KL is placed in them."""
    if not s["kl_in_advantages"]:
        return A
    to_go = variants.kl_to_go(t.old.where(t.mask, 0), t.ref.where(t.mask, 0), _options(s))
    return A - s["kl_in_advantages"] * to_go


def broadcast(A: Tensor, size: float) -> list[Tensor]:
    """The advantages to train on, if each completion meets all those of its micro-batch of this size.

    A policy term is linear in the advantages of one sign, so two sums stand for them all.
    """
    if not size:
        return [A]
    micro_batch = torch.arange(len(A)) // int(size)
    return [sum_by(micro_batch, A.clamp(min=0)), sum_by(micro_batch, A.clamp(max=0))]


# ---------------------------------------------------------------------------- the policy term

# Ratios that no pair of log-probs would give, so that grpo.py cannot compute them.
_MISWRITTEN_RATIOS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "quotient": lambda logps, old: logps / old,
    "exp_of_quotient": lambda logps, old: (logps / old).exp(),
    "no_exp": lambda logps, old: logps - old,
    "difference": lambda logps, old: logps.exp() - old.exp(),
}
WRONG_RATIOS = ("inverted", "reference", *_MISWRITTEN_RATIOS)  # each may multiply the KL too


def edges(s: Slots) -> tuple[float, float]:
    """Where the ratio is clipped."""
    return variants.clip_range(_options(s))


def policy(t: Tokens, A: Tensor, s: Slots) -> tuple[Tensor, Tensor]:
    """The policy term and the ratio, [N, T]."""
    logps, old = _ratio_inputs(t, s)
    cfg = _options(s, beta=0, use_sampler_logps=False)
    unused_weights = A[:, 0]
    loss = grpo.grpo_loss(logps, old, None, A, t.mask, unused_weights, cfg, t.sampler)
    term = loss.policy
    ratio = loss.ratio

    is_miswritten = s["ratio"] in _MISWRITTEN_RATIOS
    if is_miswritten:
        ratio = _miswritten_ratio(logps, old, t.mask, s)
    if is_miswritten or s["policy"] not in ("clip", *variants.POLICIES):
        term = _other_term(ratio, A, t.logps, old, s)
        if s["correction"] != "none":
            term = term * variants.sampler_correction(old, t.sampler, t.mask, cfg)
    if s["logged"] == "reinforce":  # that value, with the term's own gradient
        term = term + (-A * t.logps - term).detach()
    return term, ratio


def _ratio_inputs(t: Tokens, s: Slots) -> tuple[Tensor, Tensor]:
    """Two log-probs such that exp(first - second) is the objective's ratio."""
    old = t.sampler if s["use_sampler_logps"] else t.old
    if s["ratio"] == "product":
        return old + (t.logps - old).where(t.mask, 0).sum(1, keepdim=True), old
    if s["ratio"] == "inverted":
        return 2 * old - t.logps, old
    if s["ratio"] == "ignored":
        return t.logps, t.logps.detach()
    if s["ratio"] == "reference":
        return t.logps, t.ref
    return t.logps, old


def _miswritten_ratio(logps: Tensor, old: Tensor, mask: Tensor, s: Slots) -> Tensor:
    if s["importance_sampling_level"] == "sequence":
        lengths = mask.sum(1, keepdim=True).clamp(min=1)
        logps = logps.where(mask, 0).sum(1, keepdim=True) / lengths
        old = old.where(mask, 0).sum(1, keepdim=True) / lengths
    return _MISWRITTEN_RATIOS[s["ratio"]](logps.where(mask, -1), old.where(mask, -1))  # 0 would give 0 / 0


def _other_term(ratio: Tensor, A: Tensor, logps: Tensor, old: Tensor, s: Slots) -> Tensor:
    """The policy term, where grpo.py lacks its formula or its ratio."""
    name = s["policy"]
    low, high = edges(s)
    clipped = ratio.clamp(low, high)
    if name in variants.POLICIES:
        return variants.POLICIES[name](ratio, A, logps, old, _options(s))[0]
    if name == "reinforce":
        return -A * logps
    if name == "unclipped":
        return -A * ratio
    if name == "no_minimum":
        return -A * clipped
    if name == "capped":
        return -A * ratio.clamp(max=high)
    if name == "maximum":
        return -torch.maximum(ratio * A, clipped * A)
    return -torch.minimum(ratio.clamp(max=s["delta"] or math.inf) * A, clipped * A)


def ratio_of(t: Tokens, s: Slots) -> Tensor:
    """The ratio [N, T], before any cap."""
    any_advantages = torch.ones(len(t.mask), 1, dtype=torch.float64)
    return policy(t, any_advantages, s | {"delta": None})[1]


# ---------------------------------------------------------------------------- the KL term


def kl(t: Tokens, s: Slots) -> Tensor:
    """The KL term, [N, T]."""
    fault = s["kl_term"]
    if fault == "quotient":
        quotient = t.ref.where(t.mask, -1) / t.logps.where(t.mask, -1)
        term = quotient - quotient.log() - 1
    elif fault == "no_exp":
        term = 0 * t.logps - 1
    else:
        ref = {"swapped": 2 * t.logps - t.ref, "old": t.old}.get(fault, t.ref)
        u = (ref - t.logps).where(t.mask, 0)
        term = variants.other_kl(u.exp() - u - 1, u, _options(s))

    old = t.sampler if s["use_sampler_logps"] else t.old
    ratio = (t.logps - old).where(t.mask, 0).exp()
    if fault == "ratio_detached":
        term = term * ratio.detach()
    elif s["use_bias_correction_kl"] and s["kl_ratio"] == "policy" and s["ratio"] in WRONG_RATIOS:
        term = term * ratio_of(t, s)
    elif s["use_bias_correction_kl"]:
        term = term * ratio
    if fault == "detached":
        term = term.detach() + 0 * t.logps  # autograd needs some path to logps
    return term


# ---------------------------------------------------------------------------- the weights

_LARGEST_UNEVEN_SIZE = 16  # of a micro-batch that does not divide the batch


def mask_of(name: str, mask: Tensor) -> Tensor:
    """The mask [N, T] that a trainer with this choice of the slot "mask" applies."""
    if name == "given":
        return mask
    padded = torch.nn.functional.pad(mask, (1, 1))
    shifted_right = padded[:, :-2]
    shifted_left = padded[:, 2:]
    off_by_one = {
        "drops_last": mask & shifted_left,
        "drops_first": mask & shifted_right,
        "shifted": shifted_right,
        "one_more": mask | shifted_right,
    }
    return off_by_one.get(name.removesuffix("_only"), torch.ones_like(mask))


def normalizers(trace: Trace, mask: str = "given") -> list[str]:
    """The normalisers that may have made this trace."""
    if mask == "luspo":
        return ["luspo"]
    N = len(trace["logps"])
    even_sizes = [size for size in range(2, N) if N % size == 0]
    sizes = [size for size in range(2, N) if N % size == 0 or size <= _LARGEST_UNEVEN_SIZE]
    names = "token sequence sum untied padded longest width length none sequence_sum".split()
    if not trace["completion_mask"].any(1).all():
        names.append("live_sequence")
    if "group" in trace:
        names.append("group")
    if "micro_batch" in trace:
        names += ["micro_batch_ids", "micro_batch_rows"]
    names += [f"micro_batch {size}" for size in sizes]
    names += [f"sorted_micro_batch {size}" for size in even_sizes]
    names += [f"micro_batch_width {size}" for size in even_sizes]
    return names


def weights(normalizer: str, ids: Tensors, mask: Tensor, A: Tensor, max_length: int) -> Tensor:
    """The weight of each completion's tokens, [N]. `ids` has the trace's group and micro_batch, if any."""
    N, T = mask.shape
    lengths = mask.sum(1).double()
    name, _, size_text = normalizer.partition(" ")
    size = int(size_text or 0)
    cfg: Any = SimpleNamespace(max_completion_length=size, per_device_train_batch_size=size, program=SHIPPED)
    if name in TRAINED_NORMALIZERS:
        return grpo.token_weights(mask, cfg, name)
    if name == "sorted_micro_batch":
        order = lengths.argsort(stable=True)
        return grpo.token_weights(mask[order], cfg, "micro_batch")[order.argsort()]
    if name in ("group", "micro_batch_ids", "micro_batch_rows"):  # a mean of the token means of pieces
        piece = ids["group" if name == "group" else "micro_batch"]
        tokens = sum_by(piece, lengths).clamp(min=1)
        if name == "micro_batch_rows":
            return sum_by(piece, torch.ones_like(lengths)) / N / tokens
        return 1 / len(piece.unique()) / tokens
    divisors: dict[str, Any] = {
        "micro_batch_width": size * T,
        "live_sequence": (lengths > 0).sum() * lengths,
        "untied": lengths[A.any(1)].sum(),
        "luspo": N * T / lengths,
        "padded": N * T,
        "longest": N * lengths.max(),
        "width": T,
        "length": max_length,
        "none": 1,
        "sequence_sum": lengths,
    }
    divisor: Tensor = torch.ones_like(lengths) * divisors[name]
    return divisor.clamp(min=1).reciprocal()
