"""Tests the sampler: does some rival distribution explain its draws far better than the policy does?

If the policy drew them, a rival's likelihood ratio has the mean 1. So it exceeds e^EVIDENCE with a chance
below e^-EVIDENCE, however many tokens there are. Shapes: n tokens, V vocabulary.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

EVIDENCE = 16  # in nats
_MOST_SURPRISE = 4  # in standard deviations, for a rival to give the fault its name
_SHARPNESSES = (0.25, 0.5, 0.8, 1.25, 1.6, 2, 4)
_SHARES_ASTRAY = (0.1, 0.2, 0.35, 0.5, 0.7, 0.9)
_TOP_K = (1, 5, 20, 50)
_TOP_P = (0.5, 0.7, 0.8, 0.9, 0.95, 0.98)
_MIN_P = (0.02, 0.05, 0.1)


def sampler_faults(drawn: Tensor, logps: Tensor, *earlier: Tensor) -> list[str]:
    """`drawn` is [n, 1]. The log-probs [n, V] are the policy's, and those of its earlier weights."""
    name, best = max(_rivals(logps, earlier), key=lambda rival: float(rival[1].gather(1, drawn).sum()))
    if (best - logps).gather(1, drawn).sum() <= EVIDENCE:
        return []
    # To beat the policy is not yet to be right. The draws must be as likely as the rival expects of its own.
    best = best.clamp(min=-100)
    surprise = best - (best.exp() * best).sum(1, keepdim=True)
    spread = (best.exp() * surprise**2).sum().sqrt()
    is_right = surprise.gather(1, drawn).sum().abs() <= _MOST_SURPRISE * spread
    return [f"sampler={name if is_right else 'unnamed'}"]


def _rivals(logps: Tensor, earlier: tuple[Tensor, ...]) -> Iterator[tuple[str, Tensor]]:
    for old in earlier:
        yield "stale", old
    for x in _SHARPNESSES:
        yield "temperature", (logps * x).log_softmax(1)
    for share in _SHARES_ASTRAY:  # of the draws come from the distribution at any other token
        yield "context", logps.exp().lerp(logps.exp().mean(0), share).log()
    falling, order = logps.exp().sort(descending=True)
    rank = order.argsort()
    mass_above = (falling.cumsum(1) - falling).gather(1, rank)
    cuts = [rank >= k for k in _TOP_K] + [mass_above >= p for p in _TOP_P]
    cuts += [logps.exp() < p * falling[:, :1] for p in _MIN_P]
    for is_dropped in cuts:
        yield "truncated", torch.masked_fill(logps, is_dropped, -math.inf).log_softmax(1)
