"""Stand-ins for linear layers in sampling, where a pass has few tokens and reads every weight."""

from collections import defaultdict
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from plaingrpo.fast import products
from plaingrpo.fast.products import StandIn, onednn_product
from plaingrpo.model import Transformer

_READ_THE_SAME = {"q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"}  # as the others in their module
_LOW_BITS = 0xFFFF  # of a float32: those that bfloat16 lacks
_GOLDEN_STEP = 40503  # of 2¹⁶; its multiples fill that range evenly
_USUAL_TOKENS = 16  # in a pass; oneDNN chooses a weight's layout by this


def stand_ins_for(model: Transformer) -> dict[nn.Module, StandIn]:
    dtype = model.compute_dtype
    same_input = defaultdict[str, list[Any]](list)  # of linear layers, perhaps with an adapter
    stand_ins: dict[nn.Module, StandIn] = {}
    for name, layer in model.layers.named_modules():
        parent, _, leaf = name.rpartition(".")
        if leaf.endswith("_proj") and _is_copied(layer, dtype):
            same_input[parent if leaf in _READ_THE_SAME else name].append(layer)
    for layers in same_input.values():
        stand_ins |= _joined(layers, dtype)
    head = model.lm_head.weight.detach()
    if _suits_onednn(head, head.dtype):
        stand_ins[model.lm_head] = partial(_tall_product, head)
    return stand_ins


def _suits_onednn(W: Tensor, dtype: torch.dtype) -> bool:
    is_supported = dtype == torch.float32 or (dtype == torch.bfloat16 and products.CPU.get("avx512_bf16"))
    return bool(products.HAS_ONEDNN and W.is_cpu and is_supported and W.numel() >= products.LARGE_MATRIX)


def _base(layer: Any) -> Any:
    """The linear layer itself, or the one under its adapter."""
    return getattr(layer, "base", layer)


def _is_copied(layer: Any, dtype: torch.dtype) -> bool:
    """Whether a copy of its matrix is worth the memory. In bfloat16 that is 2 bytes a weight."""
    W = _base(layer).weight
    is_merged = layer is not _base(layer) and dtype == torch.bfloat16
    return _suits_onednn(W, dtype) or W.dtype != dtype or is_merged


def _joined(layers: list[Any], dtype: torch.dtype) -> dict[nn.Module, StandIn]:
    """Stand-ins for layers that read the same input. The first to be called computes for all of them."""
    product = _one_product(layers, dtype)
    if len(layers) == 1:
        return {layers[0]: product}
    widths = [_base(layer).out_features for layer in layers]
    outputs: dict[int, Tensor] = {}

    def stand_in(n: int, x: Tensor) -> Tensor:
        if not outputs:
            outputs.update(enumerate(product(x).split_with_sizes(widths, -1)))
        return outputs.pop(n)

    return {layer: partial(stand_in, n) for n, layer in enumerate(layers)}


def _one_product(layers: list[Any], dtype: torch.dtype) -> StandIn:
    """It gives the outputs of all these layers, side by side."""
    W = torch.cat([_matrix(layer, dtype) for layer in layers])
    layers = list(map(_base, layers))
    bias = None
    if any(layer.bias is not None for layer in layers):
        biases = [W.new_zeros(layer.out_features) if layer.bias is None else layer.bias for layer in layers]
        bias = torch.cat(biases).detach().to(dtype)
    if not _suits_onednn(W, dtype):
        return partial(F.linear, weight=W, bias=bias)  # at least it is cast once, and not once a token
    packed = products.ONEDNN._reorder_linear_weight(W, _USUAL_TOKENS)
    return lambda x: onednn_product(x.to(dtype), packed, bias)


@torch.no_grad()
def _matrix(layer: Any, dtype: torch.dtype) -> Tensor:
    """With its adapter merged in, if it has one."""
    if layer is _base(layer):
        return layer.weight.to(dtype)
    # The base is rounded as training rounds it.
    W = layer.base.weight.to(dtype) + layer.alpha / layer.r * layer.lora_B @ layer.lora_A
    if dtype == torch.bfloat16:
        # Rounding to the nearest would erase an adapter's small changes. So add an even spread of values to
        # the 16 bits that are cut off: each weight then rounds up as often as its change deserves.
        places = torch.arange(W.numel(), dtype=torch.int32, device=W.device).view_as(W)
        bits = W.view(torch.int32) + ((places * _GOLDEN_STEP) & _LOW_BITS)
        W = (bits & ~_LOW_BITS).view(W.dtype)
    return W.to(dtype)


def _tall_product(W: Tensor, x: Tensor) -> Tensor:
    """x Wᵀ as (W xᵀ)ᵀ. For the head's tall matrix that is as fast, and needs no copy of it."""
    tokens = x.reshape(-1, x.shape[-1]).contiguous()
    return onednn_product(W, tokens).T.contiguous().view(*x.shape[:-1], -1)
