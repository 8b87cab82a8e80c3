"""Weights laid out for decoding, where a few rows at a time meet every matrix of the model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor

from plaingrpo.model import Transformer, _Linear

_WORTH_PACKING = 2**16  # weights in a matrix; smaller ones stay in the CPU's cache anyway


def _prepare(layer: _Linear, dtype: torch.dtype) -> Callable[[Tensor], Tensor] | None:
    weight, bias = layer.weight.detach(), None if layer.bias is None else layer.bias.detach().to(dtype)
    if weight.dtype != dtype:  # cast once, not once a token
        cast = weight.to(dtype)
        return lambda x: F.linear(x, cast, bias)
    onednn = torch.ops.mkldnn  # PyTorch's own operators, but not promised ones: F.linear is the fallback
    packable = weight.is_cpu and dtype == torch.float32 and weight.numel() >= _WORTH_PACKING
    if (
        packable
        and torch.backends.cpu.get_cpu_capability().startswith("AVX")
        and hasattr(onednn, "_linear_pointwise")
    ):
        packed = onednn._reorder_linear_weight(weight, 16)
        return lambda x: onednn._linear_pointwise(x, packed, bias, "none", [], "")
    return None


@contextmanager
def prepared_for_decoding(model: Transformer) -> Iterator[None]:
    """The copies last only for this block, so the sampler can never see stale weights."""
    layers = [module for module in model.modules() if isinstance(module, _Linear)]
    try:
        for layer in layers:
            layer.prepared = _prepare(
                layer, layer.weight.dtype if layer is model.lm_head else model.compute_dtype
            )
        yield
    finally:
        for layer in layers:
            layer.prepared = None
