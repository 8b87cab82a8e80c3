"""Reads a model's weights. They load strictly, and only from safetensors."""

import torch
from torch import Tensor

from plaingrpo.chat.source import Source
from plaingrpo.fast import twins
from plaingrpo.model import Transformer, randomize, read_weights
from plaingrpo.models.vision import Vision
from plaingrpo.program import refusals


def empty_model(source: Source, wants_twins: bool = False) -> Transformer:
    """The model that config.json describes. Its weights have only their shapes, and so cost no time."""
    with torch.device("meta"):
        model = twins.build(source.decoder, wants_twins)
        if source.has_vision:
            model.vision = Vision(source.config, model.config.hidden_size)
    return model


def load_model(
    source: Source,
    dtype: torch.dtype,
    device: torch.device,
    seed: int = 0,
    wants_twins: bool = True,
    mapped: bool = False,
) -> Transformer:
    """The model with its stored weights, or with random ones if the source has no folder.

    `mapped` leaves the matrices in their file and its dtype, for the caller to bring to the device.
    """
    model = empty_model(source, wants_twins)
    mapped = mapped and source.folder is not None
    model.files = {name: content for name, content in source.files.items() if "/" not in name}
    model.to(dtype)
    model.to_empty(device="cpu" if mapped else device)  # empty memory costs nothing until it is used
    if model.config.tie_word_embeddings:
        model.lm_head.weight = model.embed_tokens.weight
    if source.folder is None:
        randomize(model, source.config.get("initializer_range", 0.02), seed)
        return model

    def leave_in_file(p: Tensor, tensor: Tensor) -> None:
        p.data = tensor if p.dim() > 1 else tensor.to(device, p.dtype, copy=True)

    with refusals():
        read_weights(model, source.folder, leave_in_file if mapped else Tensor.copy_)
    return model


def dtype_of(model: Transformer) -> str:
    return str(model.compute_dtype).removeprefix("torch.")


def weight_dtype(dtype: str) -> torch.dtype:
    return torch.float64 if dtype == "float64" else torch.float32


def set_dtype(model: Transformer, dtype: str) -> None:
    model.to(weight_dtype(dtype))
    model.bfloat16_compute = dtype == "bfloat16"
