"""Opens a model, and makes it ready to train."""

import os
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from plaingrpo import AnyPath, UserError, Values, out_of_memory
from plaingrpo.chat.chat import Chat, chat_for
from plaingrpo.chat.source import Source
from plaingrpo.config import Config
from plaingrpo.console import excerpt
from plaingrpo.fast import twins
from plaingrpo.model import Transformer
from plaingrpo.models.hub import open_source
from plaingrpo.models.lora import adapted, add_adapter, check_targets, load_adapter, trained_adapters_in
from plaingrpo.models.saving import check_loads_back
from plaingrpo.models.tiny import tiny_source
from plaingrpo.models.vision import Vision
from plaingrpo.models.weights import dtype_of, load_model, set_dtype, weight_dtype
from plaingrpo.ranks.ranks import Ranks


class Loaded(NamedTuple):
    """A model, and what turns text into its ids and back."""

    model: Transformer
    chat: Chat


def load(name: AnyPath, dtype: str = "float32", device: str | torch.device | None = None) -> Loaded:
    """The model in a Hugging Face folder, or of that name on the hub. The options are as the flags."""
    options: Values = {"dtype": str(dtype).removeprefix("torch."), "device": device and str(device)}
    cfg = Config(model=os.fspath(name), **options)
    model, chat = open_model(cfg)
    set_dtype(model, cfg.dtype)
    return Loaded(model, chat)


@out_of_memory("the size of the model")
def open_model(cfg: Config, given: Loaded | None = None, ranks: Ranks | None = None) -> Loaded:
    """The model for a run: the `given` one, or cfg.model, or a built-in task's with random weights.

    With `ranks`, the model is not ready to use until `prepare` has seen it.
    """
    check_targets(cfg.lora_target_modules)
    if given is None:
        return open_from(cfg, ranks=ranks)
    if ranks and ranks.fsdp:
        raise UserError("--fsdp cannot shard a model that was passed: save it, and name its folder as model")
    model, source = _accept(given, cfg)
    twins.switch_twins(model, cfg.kernels != "plain")
    return Loaded(model, chat_for(source, cfg))


def open_from(cfg: Config, source: Source | None = None, ranks: Ranks | None = None) -> Loaded:
    is_tiny = source is None and not cfg.model  # it gains nothing from an accelerator
    device = _pick_device(cfg.device or ("cpu" if is_tiny else None), cfg.dtype)
    if source is None:
        source = open_source(cfg.model, cfg.model_revision) if cfg.model else tiny_source(cfg)
        if not cfg.resume:  # a stored run goes on from what it began with
            _refuse_unused_weights(source)
    if ranks and ranks.fsdp and source.has_vision:
        raise UserError("--fsdp does not work with a vision model, whose passes differ from rank to rank")
    chat = chat_for(source, cfg)
    wants_twins = cfg.kernels == "fast" or (cfg.kernels == "auto" and not is_tiny)
    # Matrices that will shrink wait in their file until then, so that they are never all in float32.
    mapped = ranks is not None and _will_shrink(cfg, source, ranks)
    model = load_model(source, weight_dtype(cfg.dtype), device, cfg.seed, wants_twins, mapped)
    if is_tiny and cfg.task == "sort":
        model.load_state_dict(cfg.program.module.tiny_model(model.config.vocab_size, cfg.seed).state_dict())
    if source.adapter:
        load_adapter(model, source.adapter)
    return Loaded(model, chat)


def _refuse_unused_weights(source: Source) -> None:
    """A folder with both a model and an adapter does not say whether the one is merged into the other."""
    if source.adapter and source.adapter != source.folder:
        unused = [*source.adapter.glob("model*.safetensors")]
    else:
        unused = [*trained_adapters_in(source.folder)] if source.folder else []
    if unused:
        raise UserError(
            f"{source.name} holds both a model and an adapter, and {unused[0]} would go unused. Move the "
            "adapter to a folder of its own. Name that to apply it, or the model's if it is merged already."
        )


def _accept(given: Loaded, cfg: Config) -> tuple[Transformer, Source]:
    match given:
        case (Transformer() as model, Chat() as chat):
            source = chat.source
        case _:
            raise UserError(
                "model= takes the pair (model, chat) from plaingrpo.models.load(name). For a transformers "
                "model, save it and its tokenizer with save_pretrained, and load that folder."
            )
    for name, p in model.named_parameters():
        is_stored_small = model.bfloat16_compute and not p.requires_grad and p in _block_matrices(model)
        if p.dtype != weight_dtype(dtype_of(model)) and not is_stored_small:
            raise UserError(f"{name} was cast to {p.dtype}: choose the precision with load(name, dtype=...)")
    if cfg.max_steps != 0 or cfg.sft_file:  # an evaluation saves no model
        check_loads_back(model, source)
    if cfg.dtype not in (Config.dtype, dtype_of(model)):
        raise UserError(f"the model is in {dtype_of(model)}: load it with dtype={cfg.dtype!r}")
    if cfg.device not in (None, "auto", model.device.type, str(model.device)):
        raise UserError(f"the model is on {model.device}: load it with device={cfg.device!r}")
    return model, replace(source, folder=None, adapter=None, base=None)  # its weights may have moved since


def _pick_device(name: str | None, dtype: str) -> torch.device:
    if name is None or name == "auto":
        name = _best_device(dtype)
    try:
        device = torch.device(f"cuda:{os.getenv('LOCAL_RANK', '0')}" if name == "cuda" else name)
        torch.zeros(1, dtype=weight_dtype(dtype), device=device).item()
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        cause = excerpt(str(error).partition("\n")[0], 120)
        raise UserError(f"--device {name} cannot compute in {dtype} ({cause}). Try cpu.") from error
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def _best_device(dtype: str) -> str:
    if torch.cuda.is_available():
        return "cuda"
    suits_mps = dtype != "float64" and os.getenv("WORLD_SIZE", "1") == "1"
    return "mps" if suits_mps and torch.backends.mps.is_available() else "cpu"


@out_of_memory("the size of the model")
def make_trainable(model: Transformer, cfg: Config, trains: bool = True) -> None:
    """Apply the options for LoRA, the vision tower and precision. `trains` is off on a sampler rank."""
    model.bfloat16_compute |= cfg.dtype == "bfloat16"
    model.activation_checkpointing = cfg.activation_checkpointing
    if cfg.train_vision_tower and adapted(model):
        raise UserError("--train_vision_tower does not go with an adapter, which cannot hold the tower")
    if isinstance(model.vision, Vision):
        model.vision.vision_model.requires_grad_(cfg.train_vision_tower)
    if cfg.lora_r:
        add_adapter(model, cfg.lora_r, cfg.lora_alpha, cfg.lora_target_modules, cfg.seed)
    if not trains and _samples_in_bfloat16(cfg):  # a sampler saves nothing, so it may round its matrices
        model.bfloat16_compute = True
        _store_in_bfloat16(model, _block_matrices(model), torch.float32)
    elif not trains and cfg.sampler_dtype:
        set_dtype(model, cfg.sampler_dtype)
    elif adapted(model) and _stores_bfloat16(cfg):
        frozen = {W for W in _block_matrices(model) if not W.requires_grad}
        exact = {W for W in frozen if torch.equal(W.bfloat16().to(W), W)}  # final/ must not get rounded ones
        _store_in_bfloat16(model, exact, model.norm.weight.dtype)


def _will_shrink(cfg: Config, source: Source, ranks: Ranks) -> bool:
    """Whether `prepare` will shard the matrices, or keep them in bfloat16."""
    if not ranks.trains:
        return _samples_in_bfloat16(cfg)
    has_adapter = bool(cfg.lora_r or source.adapter)
    return ranks.shards or (has_adapter and _stores_bfloat16(cfg))


def _samples_in_bfloat16(cfg: Config) -> bool:
    return (cfg.sampler_dtype or cfg.dtype) == "bfloat16"


def _stores_bfloat16(cfg: Config) -> bool:
    return cfg.dtype == "bfloat16" and not cfg.fsdp  # FSDP wants one dtype in a block


def _block_matrices(model: Transformer) -> set[Tensor]:
    """Under bfloat16 compute, these are never used in any other dtype."""
    return {layer.weight for layer in model.layers.modules() if isinstance(layer, nn.Linear)}


def _store_in_bfloat16(model: Transformer, matrices: set[Tensor], other_dtype: torch.dtype) -> None:
    for p in model.parameters():
        p.data = p.data.to(model.device, torch.bfloat16 if p in matrices else other_dtype, copy=True)
