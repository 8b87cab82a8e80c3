"""Stand-ins for linear layers and norms in sampling, where a pass has few tokens and reads every weight."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from plaingrpo.fast import products
from plaingrpo.fast.products import StandIn, contiguous, onednn_product
from plaingrpo.model import Transformer

_READ_THE_SAME = {"q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"}  # as the others in their module
_PANEL = 32  # columns of Wᵀ that are multiplied at once; see _by_panels
_IS_INTEL = "Intel" in products.CPU.get("cpu_name", "")  # there, panels are faster than oneDNN
_USUAL_TOKENS = 16  # in a pass; oneDNN chooses a weight's layout by this


def stand_ins_for(model: Transformer) -> dict[nn.Module, StandIn]:
    dtype = model.compute_dtype
    same_input = defaultdict[str, list[nn.Linear]](list)
    stand_ins: dict[nn.Module, StandIn] = {}
    for name, layer in model.layers.named_modules():
        parent, _, leaf = name.rpartition(".")
        if isinstance(layer, nn.Linear):
            joins = leaf in _READ_THE_SAME and _is_copied(layer.weight, dtype)
            same_input[parent if joins else name].append(layer)
        elif isinstance(layer, nn.RMSNorm) and _has_short_norm(layer):
            stand_ins[layer] = _short_norm(layer)
    for layers in same_input.values():
        stand_ins |= _joined(layers, dtype)
    head = model.lm_head.weight.detach()
    if _suits_onednn(head, head.dtype):
        stand_ins[model.lm_head] = partial(_tall_product, head)
    return stand_ins


# ---------------------------------------------------------------------------- products


def _suits_onednn(W: Tensor, dtype: torch.dtype) -> bool:
    is_supported = dtype == torch.float32 or (dtype == torch.bfloat16 and products.CPU.get("avx512_bf16"))
    return bool(products.HAS_ONEDNN and W.is_cpu and is_supported and W.numel() >= products.LARGE_MATRIX)


def _is_copied(W: Tensor, dtype: torch.dtype) -> bool:
    """Whether sampling copies the matrix anyway, so that joining it with others takes no more memory."""
    return _suits_onednn(W, dtype) or W.dtype != dtype


def _joined(layers: list[nn.Linear], dtype: torch.dtype) -> dict[nn.Module, StandIn]:
    """Stand-ins for layers that read the same input. The first to be called computes for all of them."""
    product = _one_product(layers, dtype)
    if len(layers) == 1:
        return {layers[0]: product}
    widths = [layer.out_features for layer in layers]
    outputs: dict[int, Tensor] = {}

    def stand_in(n: int, x: Tensor) -> Tensor:
        if not outputs:
            outputs.update(enumerate(product(x).split_with_sizes(widths, -1)))
        return outputs.pop(n)

    return {layer: partial(stand_in, n) for n, layer in enumerate(layers)}


def _one_product(layers: list[nn.Linear], dtype: torch.dtype) -> StandIn:
    """It gives the outputs of all these layers, side by side."""
    W = _side_by_side([layer.weight for layer in layers], dtype)
    bias = None
    if any(layer.bias is not None for layer in layers):
        biases = [W.new_zeros(layer.out_features) if layer.bias is None else layer.bias for layer in layers]
        bias = _side_by_side(biases, dtype)
    if not _suits_onednn(W, dtype):
        return partial(F.linear, weight=W, bias=bias)  # at least it is cast once, and not once a token
    if _IS_INTEL and dtype == torch.float32 and len(W) % _PANEL == 0:
        return partial(_by_panels, W.unflatten(0, (-1, _PANEL)).mT.contiguous(), bias)
    packed = products.ONEDNN._reorder_linear_weight(W, _USUAL_TOKENS)
    return lambda x: onednn_product(x.to(dtype), packed, bias)


def _side_by_side(parts: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    cast = [part.detach().to(dtype) for part in parts]
    return torch.cat(cast) if len(cast) > 1 else cast[0]


def _by_panels(panels: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    """x Wᵀ + bias, where Wᵀ is cut into narrow panels [count, in, width] that each fit in the CPU's cache."""
    count, size, _ = panels.shape
    by_panel = x.reshape(-1, size).expand(count, -1, -1).bmm(panels)  # [count, tokens, width]
    y = by_panel.transpose(0, 1).reshape(*x.shape[:-1], -1)
    return y if bias is None else y.add_(bias)


def _tall_product(W: Tensor, x: Tensor) -> Tensor:
    """x Wᵀ as (W xᵀ)ᵀ. For the head's tall matrix that is as fast, and needs no copy of it."""
    tokens = x.reshape(-1, x.shape[-1]).contiguous()
    return contiguous(onednn_product(W, tokens).T).view(*x.shape[:-1], -1)


# ---------------------------------------------------------------------------- norms


def _has_short_norm(norm: nn.RMSNorm) -> bool:
    """A GPU has one kernel for the norm already."""
    is_usual = norm.elementwise_affine and norm.eps is not None and len(norm.normalized_shape) == 1
    return is_usual and norm.weight.is_cpu


def _short_norm(norm: nn.RMSNorm) -> StandIn:
    """x / √(mean x² + eps) is √C x / √(|x|² + C eps). That takes four operations, and PyTorch's a dozen."""
    C = len(norm.weight)
    scale = norm.weight.detach() * C**0.5
    least = norm.weight.new_tensor((C * (norm.eps or 0)) ** 0.5)
    return lambda x: (x * scale).div_(torch.linalg.vector_norm(x, dim=-1, keepdim=True).hypot_(least))
