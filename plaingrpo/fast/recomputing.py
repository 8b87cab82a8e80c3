"""To save memory, a block keeps only its products and attention for backward, which makes the rest again."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from plaingrpo.model import Transformer

_FEW_ACTIVATIONS = 2**23  # tokens × hidden size × layers; so few take little memory beside the weights
_COSTLY = ("mm", "addmm", "_linear_pointwise", "_scaled_dot_product")  # how those operations' names begin


def is_worth_recomputing(x: Tensor, model: Transformer) -> bool:
    """It never is on a GPU, where watching an operation from Python takes longer than the operation."""
    is_large = x.numel() * len(model.layers) > _FEW_ACTIVATIONS
    return x.is_cpu and is_large and torch.is_grad_enabled() and not model.activation_checkpointing


def recomputed(function: Callable[..., Tensor], *inputs: Any) -> Tensor:
    return checkpoint(function, *inputs, use_reentrant=False, context_fn=_contexts)


def _policy(_context: Any, operation: Any, *_inputs: Any, **_options: Any) -> CheckpointPolicy:
    is_costly = operation.__name__.startswith(_COSTLY)
    return CheckpointPolicy.MUST_SAVE if is_costly else CheckpointPolicy.PREFER_RECOMPUTE


def _contexts() -> tuple[Any, Any]:
    keeping, reusing = create_selective_checkpoint_contexts(_policy)
    return keeping, _FirstTimeOnly(reusing)


class _FirstTimeOnly:
    """What was kept serves one backward pass. A second, after retain_graph=True, computes it all again."""

    def __init__(self, context: AbstractContextManager[Any]) -> None:
        self._context = context

    def __enter__(self) -> None:
        self._context.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._context.__exit__(*error)
        self._context = nullcontext()
