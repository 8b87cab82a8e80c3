"""Twins of nn.Linear for the CPU. The choice follows from its kind and from no timing, so runs repeat."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LARGE_MATRIX = 2**16  # weights; a smaller one stays in the CPU's cache anyway

# PyTorch's oneDNN operators are not a promised interface. Without them, F.linear does the work.
ONEDNN: Any = torch.ops.mkldnn
HAS_ONEDNN = "AVX" in torch.backends.cpu.get_cpu_capability() and hasattr(ONEDNN, "_linear_pointwise")
CPU: Mapping[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
# PyTorch's usual products leave AVX-512 unused on AMD's CPUs, which alone have SSE4a. oneDNN's use it.
_ONEDNN_IS_FASTER = HAS_ONEDNN and CPU.get("sse4a") and CPU.get("avx512_f")

_Module = TypeVar("_Module", bound=nn.Module)
StandIn = Callable[[Tensor], Tensor]


def with_stand_ins(module: _Module, stand_ins: Mapping[Any, StandIn]) -> _Module:
    """A shallow copy that calls these functions in place of these submodules. The module stays as it is."""
    twin = object.__new__(type(module))  # a sharded module refuses copy.copy
    vars(twin).update(vars(module))
    twin._modules = dict(module._modules)
    for name, child in module.named_children():
        if child in stand_ins:
            vars(twin)[name] = stand_ins[child]  # Python looks here before it asks nn.Module
        else:
            twin._modules[name] = vars(twin)[name] = with_stand_ins(child, stand_ins)
    return twin


def onednn_product(x: Tensor, W: Tensor, bias: Tensor | None = None) -> Tensor:
    return ONEDNN._linear_pointwise(x, W, bias, "none", [], "")


def _suits_onednn(x: Tensor) -> bool:
    return bool(_ONEDNN_IS_FASTER and x.is_cpu and x.dtype == torch.float32 and x.numel())


def product(x: Tensor, W: Tensor) -> Tensor:
    """x Wᵀ, without a gradient."""
    if _suits_onednn(x) and W.numel() >= LARGE_MATRIX:
        return onednn_product(x.contiguous(), W)
    return F.linear(x, W)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, W: Tensor) -> Tensor:
        ctx.save_for_backward(x, W)
        ctx.set_materialize_grads(False)
        return product(x, W)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        [dy] = grads
        if dy is None:
            return None, None
        x, W = ctx.saved_tensors
        dW = product(dy.flatten(0, -2).T, x.flatten(0, -2).T) if ctx.needs_input_grad[1] else None
        return product(dy, W.T), dW


def _linear(layer: nn.Linear, x: Tensor) -> Tensor:
    y: Tensor = _Product.apply(x, layer.weight)  # type: ignore[no-untyped-call]
    return y if layer.bias is None else y + layer.bias


def with_faster_products(block: _Module, x: Tensor) -> _Module:
    """The block for inputs like x, with gradients."""
    if not _suits_onednn(x) or torch.is_autocast_enabled("cpu"):
        return block
    layers = [layer for layer in block.modules() if isinstance(layer, nn.Linear)]
    large = [layer for layer in layers if layer.weight.numel() >= LARGE_MATRIX]
    return with_stand_ins(block, {layer: partial(_linear, layer) for layer in large}) if large else block
