"""Writes a model's folder. The tensors and the other files are apart, for a run that streams the tensors."""

import json
import os
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from plaingrpo import UserError
from plaingrpo.chat.chat import Chat
from plaingrpo.chat.source import ADAPTER_CONFIG, Source, read_source
from plaingrpo.model import Transformer, stored_name
from plaingrpo.models.lora import plain_name, plain_weights, trained_adapters_in
from plaingrpo.models.weights import empty_model, write_config_files
from plaingrpo.ranks.ranks import ALONE, Ranks
from plaingrpo.run_folder import disk, run_file


def save(model: Transformer, chat: Chat, folder: str | os.PathLike[str]) -> None:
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


def _description(model: Transformer) -> dict[str, Any]:
    """The decoder's settings, and the shape of each of its weights."""
    found = dict(vars(model.config))
    for name, p in model.named_parameters(remove_duplicate=False):
        if ".lora_" not in name:
            found[plain_name(name)] = list(p.shape)
    return found


def model_tensors(model: Transformer, merged: bool, ranks: Ranks = ALONE) -> dict[str, Tensor]:
    """What model.safetensors holds. Under --fsdp they stay sharded, and every trainer must call this."""
    weights = plain_weights(model, merged, ranks)
    return {stored_name(model, name): weight.contiguous() for name, weight in weights.items()}


def write_model_files(model: Transformer, chat: Chat, folder: Path) -> None:
    """All but model.safetensors."""
    write_config_files(model, chat.source, folder)
    config = chat.source.config
    generation = chat.source.json("generation_config.json")
    generation = generation or {name: config.get(name) for name in ("bos_token_id", "pad_token_id")}
    declared = generation.get("eos_token_id")
    first = declared if isinstance(declared, list) else [declared]
    stop_ids = [n for n in dict.fromkeys([*first, *sorted(chat.stop_ids)]) if n is not None]
    if stop_ids != first:  # transformers should stop where we do
        text = json.dumps(generation | {"eos_token_id": stop_ids or None}, indent=2)
        (folder / "generation_config.json").write_text(text + "\n", "utf-8")
