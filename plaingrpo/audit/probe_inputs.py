"""Inputs that reach every branch. A real first step has ratio 1 and KL 0, which hides most bugs."""

import hashlib
import math

import numpy as np
import torch
from torch import Tensor

from plaingrpo.audit.trace import Trace

N = 64
T = 24
GROUP_SIZE = 8
IN_LAST_GROUP = torch.arange(N) >= N - GROUP_SIZE  # the tied one
ROUNDED_TIE = 0.7  # in float32, the mean of eight of these is not quite 0.7

_MICRO_BATCH_SIZES = [12, 20, 10, 22]
_HIGHEST_LOGP = -0.01
# Another shape. Both are primes, so that neither is a whole factor away from T.
_OTHER_WIDTH = 37
_OTHER_LONGEST = 19


def noise(seed: str, shape: tuple[int, ...]) -> Tensor:
    """Uniform in (-1, 1], and the same on every machine: the seed's hash, cut into pieces."""
    integers = np.frombuffer(hashlib.shake_128(seed.encode()).digest(8 * math.prod(shape)), "<u8")
    integers = integers >> np.uint64(64 - 53)  # a float64 holds 53 bits
    uniform = torch.from_numpy((integers + 1.0) / 2.0**53)
    return (2 * uniform - 1).view(shape)


def inputs(tie: float | None = 1.0) -> Trace:
    """Eight groups of eight, in float32. The last group's rewards all equal `tie`, unless that is None."""
    logps = -0.1 - 2 * noise("logps", (N, T)).abs()
    logps -= 3.4 * (noise("rare", (N, T)) > 0.9)
    whole_drift = 0.35 * noise("rows", (N, 1))  # so that whole completions leave the clipping range too
    old = logps + _gaps("old") + whole_drift
    old = old.clamp(max=logps / 20)  # so that even the bug exp(logps / old_logps) does not overflow
    far_below = -(logps + 2.1).clamp(max=0)  # only a rare token can be far less likely than in the reference
    floats = {
        "rewards": _rewards(tie),
        "logps": logps,
        "old_logps": old,
        "ref_logps": (logps + _gaps("ref") + far_below).clamp(max=_HIGHEST_LOGP),
        "sampler_logps": (old + _gaps("sampler") / 2).clamp(max=_HIGHEST_LOGP),
        "entropy": 1 + noise("entropy", (N, T)),
    }
    n = torch.arange(N)
    lengths = (7 * n + n // 5) % T + 1  # every length, in no order
    return {name: x.float() for name, x in floats.items()} | {
        "group": n // GROUP_SIZE,
        "completion_mask": (torch.arange(T) < lengths[:, None]).long(),
        "micro_batch": torch.repeat_interleave(torch.tensor(_MICRO_BATCH_SIZES)),
    }


def _gaps(seed: str) -> Tensor:
    """Between two log-probs, [N, T]: mostly small, and now and then large."""
    x = noise(seed, (N, T))
    return 0.4 * x + 3.4 * x**15


def _rewards(tie: float | None) -> Tensor:
    rewards = noise("rewards", (N,)).view(-1, GROUP_SIZE)
    rewards *= rewards.mean(1, keepdim=True).sign()  # some stay negative, but a mean is fit to divide by
    member = torch.arange(GROUP_SIZE)
    rewards[0] = member == 2  # a lone success
    rewards[1] = member != 5  # a lone failure
    rewards[2] = member % 3 == 0
    rewards[3] *= 1e-3  # such a small std shows the epsilon that is added to it
    if tie is not None:
        rewards[-1] = tie
    return rewards.flatten()


def reshaped(given: Trace) -> Trace:
    """The same completions, with the longest ones cut short and yet more padding."""
    repeated = torch.arange(_OTHER_WIDTH) % T
    wider = {name: x[:, repeated] if x.dim() == 2 else x for name, x in given.items()}
    wider["completion_mask"][:, _OTHER_LONGEST:] = 0
    return wider


def with_lone_group(given: Trace) -> Trace:
    """One completion, whose reward is 1, is a group of its own."""
    group = given["group"].clone()
    group[2 * GROUP_SIZE + 3] = N
    return given | {"group": group}


def with_unscored(given: Trace, completions: int) -> Trace:
    """The first completions of a group with varied rewards are unscored."""
    rewards = given["rewards"].clone()
    rewards.view(-1, GROUP_SIZE)[4, :completions] = math.nan
    return given | {"rewards": rewards}


def sample_trace() -> Trace:
    """A trace to try the kit on. Its trainer has one convention of its own, and one bug."""
    given = inputs()
    t = {name: given[name] for name in ("rewards", "group", "completion_mask", "logps", "old_logps")}
    R = t["rewards"].view(-1, GROUP_SIZE)
    A = ((R - R.mean(1, keepdim=True)) / (R.std(1, keepdim=True) + 1e-4)).flatten()
    logps = t["logps"].clone().requires_grad_()
    ratio = (logps - t["old_logps"]).exp()
    terms = -ratio.clamp(0.8, 1.2) * A[:, None]  # the bug: no minimum with the unclipped term
    mask = t["completion_mask"]
    loss = ((terms * mask).sum(1) / mask.sum(1)).mean()  # the convention: each completion weighs the same
    [gradient] = torch.autograd.grad(loss, logps)
    return t | {"advantages": A, "loss": loss.detach(), "logps_grad": gradient}
