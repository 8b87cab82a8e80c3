"""The twin of `Transformer.logps`.

The logits z = h Wᵀ, [n, V], would be the largest tensor in training. So they are made for a tile of the
vocabulary at a time. The log-prob is z_y - logsumexp(z), and the entropy is logsumexp(z) - E[z].
"""

from typing import Any

import torch
from torch import Tensor

from plaingrpo.fast.products import product

_CPU_TILE = 2048  # entries of the vocabulary, so that a tile fits in a CPU's cache
_MANY_LOGITS = 2**26  # at most this many are kept for backward, and a GPU is fastest on tiles of this size
_GPU_MULTIPLE = 64


def tiled_logps(hidden: Tensor, weight: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    return _TiledLogps.apply(hidden, weight, targets)  # type: ignore[no-untyped-call]


def _tile_size(h: Tensor) -> int:
    if h.is_cpu:
        return _CPU_TILE
    return max(_CPU_TILE, _MANY_LOGITS // max(1, len(h)) // _GPU_MULTIPLE * _GPU_MULTIPLE)


class _TiledLogps(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, h: Tensor, W: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        size = _tile_size(h)
        ctx.kept = []  # the first tiles' logits; backward makes the others again
        log_sums = []  # of each tile
        means = []  # E[z] within each tile
        target_logits = h.new_zeros(len(h))
        scratch = h.new_empty(len(h), min(size, len(W)))  # a new one for each tile would fragment memory
        for start in range(0, len(W), size):
            z = product(h, W[start : start + size])
            # From the same product as the sum, so that their rounding cancels where the model is sure.
            in_tile = (y - start).clamp(0, z.shape[1] - 1)
            target_logits = torch.where(y >= start, z.gather(1, in_tile[:, None])[:, 0], target_logits)
            top = z.amax(1)
            z -= top[:, None]
            e = torch.exp(z, out=scratch[:, : z.shape[1]])
            total = e.sum(1)
            log_sums.append(top + total.log())
            means.append(top + e.mul_(z).sum(1) / total)
            if ctx.needs_input_grad[0] and len(h) * (start + z.shape[1]) <= _MANY_LOGITS:
                ctx.kept.append(z.add_(top[:, None]))
        by_tile = torch.stack(log_sums)
        log_sum = by_tile.logsumexp(0)
        entropy = (by_tile.softmax(0) * (log_sum - torch.stack(means))).sum(0)
        ctx.save_for_backward(h, W, y, log_sum, entropy)
        ctx.set_materialize_grads(False)  # an unused output then has the gradient None, and costs nothing
        return target_logits - log_sum, entropy

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, Tensor | None, None]:
        # With p = softmax(z): d log p_y / dz = onehot(y) - p, and d entropy / dz = -p (log p + entropy).
        h, W, y, log_sum, entropy = ctx.saved_tensors
        d_logp, d_entropy = grads
        if d_logp is None and d_entropy is None:
            return None, None, None
        g = (torch.zeros_like(log_sum) if d_logp is None else d_logp)[:, None]
        dh: Tensor = g * W[y]
        dW = torch.empty_like(W) if ctx.needs_input_grad[1] else None
        size = _tile_size(h)
        for start in range(0, len(W), size):
            tile = slice(start, start + size)
            z = ctx.kept.pop(0) if ctx.kept else product(h, W[tile])
            log_p = z.sub_(log_sum[:, None])
            factor = g if d_entropy is None else g + d_entropy[:, None] * (log_p + entropy[:, None])
            dz = log_p.exp_().mul_(-factor)
            dh += product(dz, W[tile].T)
            if dW is not None:
                dW[tile] = product(dz.T, h.T)
        if dW is not None:
            dW.index_add_(0, y, g * h)
        return dh, dW, None
