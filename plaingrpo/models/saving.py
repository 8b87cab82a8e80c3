"""Writes a model's folder. The tensors and the other files are apart, for a run that streams the tensors."""

import json
from pathlib import Path

from safetensors.torch import save_file

from plaingrpo import AnyPath, Json, Tensors, UserError
from plaingrpo.chat.chat import Chat
from plaingrpo.chat.source import ADAPTER_CONFIG, Source, read_source
from plaingrpo.model import Transformer, stored_name, write_config
from plaingrpo.models.lora import plain_name, plain_weights, trained_adapters_in
from plaingrpo.models.weights import empty_model
from plaingrpo.ranks.ranks import ALONE, Ranks
from plaingrpo.run_folder import disk, run_file

_DTYPE_KEYS = ("dtype", "torch_dtype")  # its new and its old name in config.json


def save(model: Transformer, chat: Chat, folder: AnyPath) -> None:
    """Write a folder that `load` and transformers open. An adapter is merged into the weights."""
    model = next(part for part in model.modules() if isinstance(part, Transformer))  # it may be wrapped
    check_loads_back(model, chat.source)
    folder = Path(folder).expanduser()
    if run_file.is_run(folder):
        raise UserError(f"{folder} is a run folder, whose config.json would be lost: name another folder")
    ours = {*chat.source.files, "generation_config.json"}
    others = [folder / name for name in read_source(folder.name, folder).files.keys() - ours]
    others += [*folder.glob(ADAPTER_CONFIG), *trained_adapters_in(folder)]
    if others:
        raise UserError(f"{min(others)} would be loaded with this model: remove it, or name another folder")
    with disk.writing(folder):
        write_model_files(model, chat, folder)
        save_file(model_tensors(model, merged=True), folder / "model.safetensors", {"format": "pt"})


def check_loads_back(model: Transformer, source: Source) -> None:
    """Refuse a model that differs from the config.json which would be saved with it."""
    described = _description(empty_model(source))
    actual = _description(model)
    for name in actual | described:
        if actual.get(name) != described.get(name):
            raise UserError(
                f"the model would not load back: its {name} is {actual.get(name)}, but the config.json of "
                f"{source.name} gives {described.get(name)}. Load it from a folder whose config.json fits it."
            )


def _description(model: Transformer) -> Json:
    """The decoder's settings, and the shape of each of its weights."""
    found = dict(vars(model.config))
    for name, p in model.named_parameters(remove_duplicate=False):
        if ".lora_" not in name:
            found[plain_name(name)] = list(p.shape)
    return found


def model_tensors(model: Transformer, merged: bool, ranks: Ranks = ALONE) -> Tensors:
    """What model.safetensors holds. Under --fsdp they stay sharded, and every trainer must call this."""
    weights = plain_weights(model, merged, ranks)
    return {stored_name(model, name): weight.contiguous() for name, weight in weights.items()}


def write_model_files(model: Transformer, chat: Chat, folder: Path) -> None:
    """All but model.safetensors."""
    chat.source.write_all_but_config(folder)
    written = write_config(model, chat.source.decoder_settings)
    config = chat.source.config | {key: written[key] for key in ("tie_word_embeddings", *_DTYPE_KEYS)}
    for section in (config.get("text_config", {}), config.get("vision_config", {})):
        section.update({key: written[key] for key in _DTYPE_KEYS if key in section})
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", "utf-8")

    generation = chat.source.json("generation_config.json")
    generation = generation or {name: config.get(name) for name in ("bos_token_id", "pad_token_id")}
    declared = generation.get("eos_token_id")
    first = declared if isinstance(declared, list) else [declared]
    stop_ids = [n for n in dict.fromkeys([*first, *sorted(chat.stop_ids)]) if n is not None]
    if stop_ids != first:  # transformers should stop where we do
        text = json.dumps(generation | {"eos_token_id": stop_ids or None}, indent=2)
        (folder / "generation_config.json").write_text(text + "\n", "utf-8")
