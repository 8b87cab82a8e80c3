"""Skips the backward pass through the model where the loss sends nothing back, as for a tied group.

It looks at the gradient itself, so it stays exact whatever terms the loss has.
"""

from typing import Any

import torch
from torch import Tensor


def without_zero_gradient(x: Tensor) -> Tensor:
    """A copy of x, which passes a gradient of all zeros on as None. Autograd then computes nothing."""
    return _Gate.apply(x)  # type: ignore[no-untyped-call]


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor | None:
        [gradient] = grads
        return gradient if gradient.any() else None
