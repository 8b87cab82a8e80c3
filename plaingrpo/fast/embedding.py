"""The twin of nn.Embedding. Its gradient is as large as the table, and nearly all zeros."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn


def large_zeros(like: Tensor) -> Tensor:
    """torch.zeros_like. NumPy's zeros come in huge pages, which cost nothing until they are written to."""
    if not like.is_cpu:
        return torch.zeros_like(like)
    memory = torch.from_numpy(np.zeros(like.nbytes, np.uint8))
    return memory.view(like.dtype).view(like.shape)


class FastEmbedding(nn.Embedding):
    def __init__(self, plain: nn.Embedding) -> None:
        super().__init__(plain.num_embeddings, plain.embedding_dim, plain.padding_idx, device="meta")
        self.weight = plain.weight

    def forward(self, input: Tensor) -> Tensor:
        if self.sparse or self.max_norm or self.scale_grad_by_freq:
            return super().forward(input)
        return _Lookup.apply(input, self.weight, self.padding_idx)  # type: ignore[no-untyped-call]


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, table: Tensor, pad_id: int | None) -> Tensor:
        ctx.save_for_backward(ids, table)
        ctx.pad_id = pad_id
        return F.embedding(ids, table)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, Tensor, None]:
        ids, table = ctx.saved_tensors
        [dx] = grads
        d_table = large_zeros(table).index_add_(0, ids.flatten(), dx.flatten(0, -2))
        if ctx.pad_id is not None:
            d_table[ctx.pad_id] = 0
        return None, d_table, None
