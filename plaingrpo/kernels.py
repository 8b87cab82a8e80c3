"""Twins of a model that compute the same numbers faster, or in less memory.

A twin shares the model's weights and leaves the model as it is, so nothing else needs this file.
"""

import copy
import ctypes
import os
import platform
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from plaingrpo.model import Transformer, _TiledLogps

__all__ = ["for_decoding", "for_training"]

_WORTH_PACKING = 2**16  # weights in a matrix; smaller ones stay in the CPU's cache anyway
_PANEL = 32  # columns of Wᵀ that decoding multiplies by at once; see _by_panels
_READ_THE_SAME = {"q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"}  # as the others in their module
_WORTH_RECOMPUTING = 2**12  # hidden size × layers; below this, activations take little memory
_FEW_TOKENS = 384  # and so do those of this many tokens, beside the weights and the optimizer

# PyTorch's oneDNN operators are not a promised interface. Without them, F.linear does the work.
_ONEDNN: Any = torch.ops.mkldnn
_HAS_ONEDNN = "AVX" in torch.backends.cpu.get_cpu_capability() and hasattr(_ONEDNN, "_linear_pointwise")
_CPU: Mapping[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
# PyTorch's usual products leave AVX-512 unused on AMD's CPUs, which alone have SSE4a. oneDNN's use it.
_ONEDNN_IS_FASTER = _HAS_ONEDNN and _CPU.get("sse4a") and _CPU.get("avx512_f")
_IS_INTEL = "Intel" in _CPU.get("cpu_name", "")  # there, decoding by panels is faster than by oneDNN
# oneDNN keeps code and buffers for each shape that it has seen, and nearly every batch has a new one.
for _cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_cache, "64")
# glibc returns freed memory to the system, and paging it in again would take a tenth of each step.
if platform.libc_ver()[0] == "glibc":
    ctypes.CDLL(None).mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD: keep it
    ctypes.CDLL(None).mallopt(-3, 2**25)  # M_MMAP_THRESHOLD: for blocks of up to 32 MB, the most it allows

_Module = TypeVar("_Module", bound=nn.Module)
_Unary = Callable[[Tensor], Tensor]


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.forward = function


def _twin(module: _Module, replaced: Mapping[Any, Callable[..., Tensor]]) -> _Module:
    """A shallow copy in which these functions stand in for these submodules."""
    twin = copy.copy(module)
    twin._modules = dict(module._modules)
    for name, child in module.named_children():
        function = replaced.get(child)
        twin._modules[name] = _Function(function) if function else _twin(child, replaced)
        vars(twin)[name] = function or twin._modules[name]  # found and called without nn.Module's detours
    return twin


def _plain(module: nn.Module, kind: type[_Module]) -> dict[str, _Module]:
    """The layers of this kind whose behaviour nobody has changed, by name."""
    layers = {name: x for name, x in module.named_modules() if type(x) is kind}
    return {name: x for name, x in layers.items() if not x._forward_hooks and not x._forward_pre_hooks}


def _onednn(x: Tensor, W: Tensor, bias: Tensor | None = None) -> Tensor:
    out: Tensor = _ONEDNN._linear_pointwise(x, W, bias, "none", [], "")
    return out


def _by_rows(x: Tensor) -> Tensor:
    """x.contiguous(). For a transposed matrix, a shuffle of channels does the same twice as fast."""
    if x.dim() != 2 or x.is_contiguous():
        return x
    return F.channel_shuffle(x.T.reshape(1, 1, 1, -1).permute(0, 3, 1, 2), x.shape[1]).view(x.shape)


def _linear(x: Tensor, W: Tensor) -> Tensor:
    """x Wᵀ by the best product for this machine. The choice is no timing, so two runs make the same one."""
    is_large = x.numel() and W.numel() >= _WORTH_PACKING
    if _ONEDNN_IS_FASTER and is_large and x.is_cpu and x.dtype == torch.float32:
        return _onednn(_by_rows(x), W)
    return F.linear(x, W)


class _Product(torch.autograd.Function):
    """x Wᵀ, which is not computed again if it is `known`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, W: Tensor, known: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, W)
        return _linear(x, W) if known is None else known.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (x, W), [g] = ctx.saved_tensors, grads
        dW = _linear(g.flatten(0, -2).T, x.flatten(0, -2).T) if ctx.needs_input_grad[1] else None
        return _linear(g, W.T), dW, None


class _AttentionOnce(TorchDispatchMode):
    """Adds what PyTorch's attention kernels return to `kept` the first time, and takes it out the next."""

    def __init__(self, kept: list[Any], is_first: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.kept, self.is_first = kept, is_first

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not op.__name__.startswith("_scaled_dot_product"):
            return op(*args, **kwargs or {})
        results = self.kept.pop(0) if self.kept and not self.is_first else op(*args, **kwargs or {})
        if self.is_first:
            self.kept.append(results)
        return tuple(x.detach() if isinstance(x, Tensor) else x for x in results)

    def around(self, attend: Callable[..., Tensor], q: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        # A GPU's kernels return what backward needs only if a gradient is wanted.
        with torch.enable_grad(), self:  # it slows every operation that it sees, so it sees only these
            return attend(_wanting_gradient(q), *args, **kwargs)


def _wanting_gradient(x: Tensor) -> Tensor:
    return x if x.requires_grad else x.detach().requires_grad_()


def _recomputed(block: nn.Module, dtype: torch.dtype, hidden: Tensor, *rest: Any) -> Tensor:
    """Run a block, and keep only its products and attention. Backward runs it again to get the cheap rest."""
    layers, products, attention = _plain(block, nn.Linear).values(), list[Tensor](), list[Any]()

    def linear(layer: nn.Linear, is_first: bool, x: Tensor) -> Tensor:
        known = products.pop(0) if products and not is_first else None
        usable = None if known is None or known._version else known  # not if it was changed in place
        y: Tensor = _Product.apply(x.to(dtype), layer.weight.to(dtype), usable)  # type: ignore[no-untyped-call]
        if is_first:
            products.append(y.detach())
        return y if layer.bias is None else y + layer.bias.to(dtype)

    def run(*inputs: Any, is_first: bool = False) -> Tensor:
        out: Tensor = _twin(block, {x: partial(linear, x, is_first) for x in layers})(*inputs)
        return out

    def either_pass(*inputs: Any) -> Tensor:
        # `checkpoint` calls this without gradients at first, and with them in backward.
        once = _AttentionOnce(attention, is_first=not torch.is_grad_enabled())
        return run(*(partial(once.around, x) if callable(x) else x for x in inputs), is_first=once.is_first)

    learns = torch.is_grad_enabled() and any(x.requires_grad for x in (hidden, *block.parameters()))
    if not learns or hidden.shape[:2].numel() <= _FEW_TOKENS:
        return run(hidden, *rest)
    # The reentrant kind builds no graph the first time. A graph's many small pieces would fragment memory.
    out: Tensor = checkpoint(either_pass, _wanting_gradient(hidden), *rest, use_reentrant=True)
    return out


def _grad(weight: Tensor) -> Tensor | None:
    """The tensor that collects the weight's gradient, unless it is frozen."""
    if weight.grad is None and weight.requires_grad:
        weight.grad = torch.zeros_like(weight)
    return weight.grad if weight.requires_grad else None


class _InPlaceHead(_TiledLogps):
    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor, None, None, None]:
        return _TiledLogps.gradient(ctx, _grad(ctx.saved_tensors[1]), *grads), None, None, None


def for_training(model: Transformer) -> Transformer:
    """A twin with faster products and half the memory, for `.backward()` but not `torch.autograd.grad`."""
    if model.config.hidden_size * len(model.layers) < _WORTH_RECOMPUTING:
        return model
    blocks = () if model.activation_checkpointing else model.layers
    twin = _twin(model, {block: partial(_recomputed, block, model.compute_dtype) for block in blocks})
    for weight in model.parameters() if torch.is_grad_enabled() else ():
        _grad(weight)  # made during backward, these would lie scattered among the activations' memory
    # The head and the embedding are the largest matrices, so they add to .grad without a copy of their size.
    W = model.lm_head.weight
    twin.embed_tokens.sparse = model.device.type == "cpu"
    vars(twin)["logps"] = lambda h, y, temperature=1.0: _InPlaceHead.apply(h / temperature, W, y, _linear)  # type: ignore[no-untyped-call]
    return twin


def _by_panels(panels: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    """x Wᵀ + bias, where Wᵀ is cut into narrow panels [count, in, width] that each fit in the CPU's cache."""
    count, size, _ = panels.shape
    y = x.reshape(-1, size).expand(count, -1, -1).bmm(panels).transpose(0, 1).reshape(*x.shape[:-1], -1)
    return y if bias is None else y.add_(bias)


def _suits_onednn(W: Tensor, dtype: torch.dtype) -> bool:
    is_supported = dtype == torch.float32 or (dtype == torch.bfloat16 and _CPU.get("avx512_bf16"))
    return bool(_HAS_ONEDNN and W.is_cpu and is_supported and W.numel() >= _WORTH_PACKING)


def _prepare(layers: list[nn.Linear], dtype: torch.dtype) -> _Unary:
    """One product that gives the outputs of all these layers, side by side."""
    W = _join([x.weight for x in layers], dtype)
    biases = [x.weight.new_zeros(len(x.weight)) if x.bias is None else x.bias for x in layers]
    bias = _join(biases, dtype) if any(x.bias is not None for x in layers) else None
    if not _suits_onednn(W, dtype):
        return partial(F.linear, weight=W, bias=bias)  # at least it is cast once, and not once a token
    if _IS_INTEL and dtype == torch.float32 and len(W) % _PANEL == 0:
        return partial(_by_panels, W.unflatten(0, (-1, _PANEL)).mT.contiguous(), bias)
    packed = _ONEDNN._reorder_linear_weight(W, 16)
    return lambda x: _onednn(x.to(dtype), packed, bias)


def _join(parts: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    return (torch.cat([*parts]) if parts[1:] else parts[0]).detach().to(dtype)


def _together(layers: list[nn.Linear], dtype: torch.dtype) -> dict[nn.Module, _Unary]:
    """Stand-ins for layers that read the same input. The first to be called computes for all of them."""
    product, widths = _prepare(layers, dtype), [len(x.weight) for x in layers]
    waiting: dict[int, tuple[Tensor, Tensor]] = {}  # for each layer, an input and its output

    def stand_in(n: int, x: Tensor) -> Tensor:
        if n not in waiting or waiting[n][0] is not x:
            waiting.update(enumerate((x, y) for y in product(x).split_with_sizes(widths, -1)))
        return waiting.pop(n)[1]

    return {x: partial(stand_in, n) if layers[1:] else product for n, x in enumerate(layers)}


def _short_norm(norm: nn.RMSNorm) -> _Unary:
    """x / √(mean x² + eps) is √C x / √(|x|² + C eps). That takes four operations, and PyTorch's a dozen."""
    C, eps = len(norm.weight), torch.finfo(torch.float32).eps if norm.eps is None else norm.eps
    scale, least = norm.weight.detach() * C**0.5, norm.weight.new_tensor((C * eps) ** 0.5)
    return lambda x: (x * scale).div_(torch.linalg.vector_norm(x, dim=-1, keepdim=True).hypot_(least))


def for_decoding(model: Transformer) -> Transformer:
    """Weights are copied into a layout for a few rows at a time, so make a new twin after each update."""
    dtype, groups = model.compute_dtype, defaultdict[str, list[nn.Linear]](list)
    for name, layer in _plain(model.layers, nn.Linear).items():
        parent, _, leaf = name.rpartition(".")
        joins = leaf in _READ_THE_SAME and _suits_onednn(layer.weight, dtype)  # it is copied anyway
        groups[parent if joins else name].append(layer)
    replaced = {x: f for layers in groups.values() for x, f in _together(layers, dtype).items()}
    W = model.lm_head.weight.detach()
    if W.is_cpu and W.dtype == torch.float32:  # a GPU has one kernel for the norm
        norms = _plain(model.layers, nn.RMSNorm).values()
        replaced |= {x: _short_norm(x) for x in norms if x.elementwise_affine and x.weight.dim() == 1}
    if _plain(model.lm_head, nn.Linear) and _suits_onednn(W, W.dtype):
        # For so tall a matrix, W xᵀ is as fast and needs no copy.
        replaced[model.lm_head] = lambda x: _by_rows(_onednn(W, x.contiguous()).T)
    return _twin(model, replaced)
