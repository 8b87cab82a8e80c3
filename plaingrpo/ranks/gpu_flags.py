"""PyTorch's settings for a GPU hold for the whole process, so a run puts back those that it changes."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from plaingrpo.config import Config

_WORKSPACE = "CUBLAS_WORKSPACE_CONFIG"
_FIXED_WORKSPACE = ":4096:8"  # cuBLAS repeats its results only with one of a fixed size


@contextmanager
def gpu_flags(cfg: Config) -> Iterator[None]:
    with ExitStack() as undo:
        if cfg.full_determinism:
            _be_deterministic(undo)
        if cfg.device != "cpu" and torch.cuda.is_available():
            _set_up_cuda(cfg, undo)
        yield


def _be_deterministic(undo: ExitStack) -> None:
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    undo.callback(torch.use_deterministic_algorithms, was_on, warn_only=only_warned)
    torch.use_deterministic_algorithms(True)
    filling: Any = torch.utils.deterministic
    _restore_later(filling, "fill_uninitialized_memory", undo)
    filling.fill_uninitialized_memory = False  # it would take up memory that we reserve and never use
    if _WORKSPACE not in os.environ:
        undo.callback(os.environ.pop, _WORKSPACE, None)
        os.environ[_WORKSPACE] = _FIXED_WORKSPACE


def _set_up_cuda(cfg: Config, undo: ExitStack) -> None:
    cuda = torch.backends.cuda
    undo.callback(cuda.enable_cudnn_sdp, cuda.cudnn_sdp_enabled())
    cuda.enable_cudnn_sdp(False)  # it builds a plan for each shape, and ours keep changing
    # The head stays in float32 under bfloat16. Without TF32, it would cost more than all the layers.
    if cfg.tf32 is not None or cfg.dtype == "bfloat16":
        libraries: list[Any] = [cuda.matmul, torch.backends.cudnn]
        for library in libraries:
            # torch has a newer switch too. The older sets both, but cannot be read once the newer was used.
            _restore_later(getattr(library, "conv", library), "fp32_precision", undo)
            _restore_later(library, "allow_tf32", undo)
            library.allow_tf32 = cfg.tf32 is not False


def _restore_later(settings: Any, name: str, undo: ExitStack) -> None:
    with suppress(AttributeError, RuntimeError):
        undo.callback(setattr, settings, name, getattr(settings, name))
