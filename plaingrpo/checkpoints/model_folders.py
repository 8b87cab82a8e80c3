"""Model folders from a run: final/ at its end, or the model in any of its checkpoints."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from plaingrpo import AnyPath, Json, UserError, Values
from plaingrpo.chat.chat import Chat, chat_for
from plaingrpo.chat.source import read_source
from plaingrpo.checkpoints.checkpoint import Checkpoint
from plaingrpo.checkpoints.tensor_files import TensorWriter, read_tensor, tensor_names
from plaingrpo.config import Config
from plaingrpo.model import Transformer
from plaingrpo.models.hub import open_source
from plaingrpo.models.lora import adapted, adapter_tensors, write_adapter_files
from plaingrpo.models.opening import Loaded, make_trainable, open_from
from plaingrpo.models.saving import model_tensors, write_model_files
from plaingrpo.ranks.ranks import Ranks
from plaingrpo.run_folder import disk, run_file

_MODEL_FILES = "model-files"  # the small files of a model that was passed from memory
_OUTDATED = {"final": "final-outdated", "adapter": "adapter-outdated"}
# The options of a run that make its model and its chat.
_OF_THE_WEIGHTS = ("task", "model", "model_revision", "dtype", "lora_r", "lora_alpha", "lora_target_modules")
_OF_THE_TEMPLATE = ("chat_template", "chat_template_path", "chat_template_kwargs")
_OF_THE_PROMPTS = ("system_prompt", "chat_template_date", "image_splitting")


def keep_model_files(folder: Path, chat: Chat, was_passed: bool) -> None:
    """What the report needs to show tokens, and what a checkpoint needs if its model has no folder."""
    if chat.tokenizer.exists:
        disk.write(folder / "tokenizer.json", chat.tokenizer.as_json())
    if was_passed:
        for name, content in chat.source.files.items():
            disk.write(folder / _MODEL_FILES / name, content)


def set_models_aside(folder: Path) -> None:
    """The run goes on, so the models of its earlier end must not be taken for its own."""
    for name, aside in _OUTDATED.items():
        if (folder / name).exists():
            with disk.writing(folder / aside):
                disk.discard(folder / aside)
                (folder / name).rename(folder / aside)


def write_models(folder: Path, model: Transformer, chat: Chat, base: str | None, ranks: Ranks) -> None:
    """final/, and with LoRA also adapter/. If the adapter's `base` model has no name, it goes into base/."""
    if not (ranks.is_main or ranks.shards):
        return
    _write_model(folder / "final", model, chat, ranks, merged=True)
    if ranks.is_main:
        for aside in _OUTDATED.values():
            disk.discard(folder / aside)
    if not adapted(model):
        return
    if base is None:
        _write_model(folder / "base", model, chat, ranks, merged=False)
    with TensorWriter(adapter_tensors(model), ranks) as tensors:
        if ranks.is_main:
            start = chat.source if base else open_source(str(folder.absolute() / "base"))
            with disk.atomically(folder / "adapter") as draft:
                write_adapter_files(
                    model, chat.source, start.base or (base or start.name, start.commit), draft
                )
                start.mark_as_base(draft)
                tensors.write(draft / "adapter_model.safetensors")


def _write_model(path: Path, model: Transformer, chat: Chat, ranks: Ranks, merged: bool) -> None:
    with TensorWriter(model_tensors(model, merged, ranks), ranks) as tensors:
        if ranks.is_main:
            with disk.atomically(path) as draft:
                write_model_files(model, chat, draft)
                tensors.write(draft / "model.safetensors")


def newest_state(folder: Path) -> Path:
    """What a run folder stands for: its final/, unless the run went on to a checkpoint with other weights.

    A stored run may have the final/ of an earlier end. The weights decide, since a copy loses its dates.
    """
    final = folder / "final"
    found = disk.checkpoints(folder)
    if not found or not final.is_dir():
        return [final, *found][-1]
    if run_file.read_run(folder).get("load_best_model_at_end"):
        return final
    files = folder.glob("*/*model.safetensors")  # in final/, adapter/ and base/
    written = {_digest(file, name) for file in files for name in tensor_names(file)}
    saved = Checkpoint(found[-1]).files
    newest = {_digest(saved[name], name) for name in saved if name.startswith("model.")}
    return final if newest <= written else found[-1]


def _digest(file: Path, name: str) -> int:
    return hash(read_tensor(file, name).double().numpy().tobytes())


def load_checkpoint(path: AnyPath, device: str | None = None) -> Loaded:
    """The model in a checkpoint, or in a run folder's newest one, as `load` would return it."""
    return open_checkpoint(path, {"device": device})


def open_checkpoint(path: AnyPath, changes: Values) -> Loaded:
    """The same, with `changes` to the run's options."""
    given = Path(path).expanduser().absolute()
    inside = disk.checkpoints(given)
    path = inside[-1] if inside else given
    if not (path / "state.json").exists():
        raise UserError(f"{given} is no checkpoint, and holds none")
    run = run_file.read_run(path.parent)
    model, chat = _starting_model(path.parent, run, changes)
    _load_weights(model, Checkpoint(path))
    if "stop_ids" in run["inputs"]:
        chat = chat.with_stop_ids(run["inputs"]["stop_ids"])
    return Loaded(model, chat)


def _starting_model(folder: Path, run: Json, changes: Values) -> Loaded:
    options: Any = {name: run.get(name) for name in (*_OF_THE_WEIGHTS, *_OF_THE_TEMPLATE, *_OF_THE_PROMPTS)}
    cfg = Config(**options | changes)
    # The files are checked under the run's own template, whatever the changes make of it afterwards.
    as_run = replace(cfg, **{name: options[name] for name in _OF_THE_TEMPLATE})
    files = folder / _MODEL_FILES
    source = None
    if files.is_dir():
        source = read_source(str(files), files)
    elif cfg.model:
        source = open_source(cfg.model, cfg.model_revision)
    model, chat = open_from(as_run, source)
    if not chat.source.has_fingerprint(run["inputs"]["model"]):
        raise UserError(f"the files of {chat.source.name} have changed since the run, and it needs them")
    make_trainable(model, cfg)
    return Loaded(model, chat if cfg == as_run else chat_for(chat.source, cfg))


def _load_weights(model: Transformer, saved: Checkpoint) -> None:
    if "model.lm_head.weight" in saved.files:  # it is not tied, whatever config.json says
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    weights = dict(model.named_parameters())
    for stored in saved.names_under("model."):
        tensor = saved.tensor(f"model.{stored}")
        name = re.sub(r"\b_\w+\.", "", stored)  # without a wrapper's part, such as torch.compile's _orig_mod
        if name not in weights or weights[name].shape != tensor.shape:
            raise UserError(f"{saved.path} holds {name}, which its run's options do not account for")
        weights[name].detach().copy_(tensor)
    for name, buffer in model.named_buffers():  # only an edited model.py has any
        if f"buffer.model.{name}" in saved.files:
            buffer.copy_(saved.tensor(f"buffer.model.{name}"))
