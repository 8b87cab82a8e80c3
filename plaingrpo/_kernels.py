"""Speed-ups that change where numbers are kept, and not what is computed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor

from plaingrpo.model import Transformer, _Linear

_WORTH_PACKING = 2**16  # weights in a matrix; smaller ones stay in the CPU's cache anyway


def keep_gradients(model: Transformer) -> None:
    """Give each trained weight one gradient buffer for the whole run.

    Fresh memory is slow, and the gradients of the embedding and the head are as large as those matrices.
    So the head adds to its buffer in place, and the embedding only to the rows that were looked up.
    """
    for p in model.parameters():
        p.grad = torch.zeros_like(p) if p.requires_grad else None
    model._head_grad = model.lm_head.weight.grad
    model.embed_tokens.sparse = model.device.type == "cpu"


def _prepare(layer: _Linear, dtype: torch.dtype, is_head: bool) -> Callable[[Tensor], Tensor] | None:
    weight, bias = layer.weight.detach(), None if layer.bias is None else layer.bias.detach().to(dtype)
    if weight.dtype != dtype:  # cast once, not once a token
        cast = weight.to(dtype)
        return lambda x: F.linear(x, cast, bias)
    # PyTorch's oneDNN operators are not a promised interface. Without them, F.linear does the work.
    onednn, is_x86 = torch.ops.mkldnn, torch.backends.cpu.get_cpu_capability().startswith("AVX")
    usable = weight.is_cpu and dtype == torch.float32 and is_x86 and hasattr(onednn, "_linear_pointwise")
    if not usable or weight.numel() < _WORTH_PACKING:
        return None
    if is_head:  # for so tall a matrix, W xᵀ is as fast and needs no copy
        return lambda x: onednn._linear_pointwise(weight, x.contiguous(), None, "none", [], "").T.contiguous()
    packed = onednn._reorder_linear_weight(weight, 16)
    return lambda x: onednn._linear_pointwise(x, packed, bias, "none", [], "")


@contextmanager
def prepared_for_decoding(model: Transformer) -> Iterator[None]:
    """Weights laid out for a few rows at a time. The copies end with this block, so none is ever stale."""
    layers = [module for module in model.layers.modules() if isinstance(module, _Linear)]
    # glibc hands freed memory back to the system, unless it has seen a block this large come and go.
    # Each token's logits would then be paged in anew.
    torch.empty(30 * 2**20, dtype=torch.uint8)
    try:
        model.lm_head.prepared = _prepare(model.lm_head, model.lm_head.weight.dtype, is_head=True)
        for layer in layers:
            layer.prepared = _prepare(layer, model.compute_dtype, is_head=False)
        yield
    finally:
        for layer in [model.lm_head, *layers]:
            layer.prepared = None
