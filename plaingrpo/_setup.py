"""From options to the things that a run works with: the device, the model and its reference, the data."""

import copy
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from plaingrpo import UserError, _tasks
from plaingrpo._chat import Chat
from plaingrpo._console import count, warn
from plaingrpo._data import Data, Loader, hold_out
from plaingrpo._images import Processor
from plaingrpo._kernels import keep_gradients
from plaingrpo._lora import add_adapter
from plaingrpo._pretrained import Source, load_model, open_source
from plaingrpo._rollouts import read_replay
from plaingrpo._vision import Vision
from plaingrpo.model import Transformer

if TYPE_CHECKING:
    from plaingrpo.grpo import Config


def pick_device(name: str | None, dtype: str, local_rank: int = 0, distributed: bool = False) -> torch.device:
    if name in (None, "auto"):
        mps = torch.backends.mps.is_available() and dtype != "float64" and not distributed
        name = "cuda" if torch.cuda.is_available() else "mps" if mps else "cpu"
    try:
        device = torch.device(f"cuda:{local_rank}" if name == "cuda" else str(name))
        torch.zeros(1, dtype=torch.float64 if dtype == "float64" else torch.float32, device=device).item()
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        cause = str(error).partition("\n")[0]
        raise UserError(
            f"--device {name} cannot compute in {dtype} here ({cause:.120}). Try --device cpu."
        ) from error
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def open_model(cfg: "Config", device: torch.device) -> tuple[Transformer, Loader]:
    source: Source | None = open_source(cfg.model) if cfg.model else _tasks.tiny_model(cfg.task)
    if source is None:
        raise UserError("name a --model to train, such as HuggingFaceTB/SmolLM2-135M-Instruct or a folder")
    model = load_model(source, torch.float64 if cfg.dtype == "float64" else torch.float32, device, cfg.seed)
    model.activation_checkpointing = cfg.activation_checkpointing
    processor = None
    if isinstance(model.vision, Vision):
        processor = Processor(source, model.vision, cfg.image_splitting)
    elif cfg.image_splitting or cfg.train_vision_tower:
        raise UserError(
            f"--image_splitting and --train_vision_tower need a vision model, and {source.name} is not one"
        )
    chat = Chat(source, cfg.chat_template_kwargs, bare=cfg.system_prompt == "")
    return model, Loader(cfg, chat, model.config, processor)


def open_data(cfg: "Config", loader: Loader) -> tuple[Data, Data | None, int, Data]:
    """The training data, the evaluation data, the number of prompts in an epoch, and the warm-up's data."""
    train, held = Data("no data"), None
    if cfg.train_file and cfg.task and not cfg.model:
        raise UserError(
            f"the model of --task {cfg.task} knows only that task's words: name a --model for your data"
        )
    if cfg.train_file and (cfg.eval_holdout or not cfg.replay):
        train = loader.file(cfg.train_file)
    elif not cfg.train_file and (rows := _tasks.rows(cfg.task)):
        train = loader.rows(f"Task {cfg.task}", ((0, row) for row in rows[0]))
        if not cfg.eval_file and not cfg.eval_holdout:
            held = loader.rows("Evaluation", ((0, row) for row in rows[1]))
    if cfg.eval_holdout:
        if not train:
            raise UserError("--eval_holdout takes its rows from --train_file, and there is none")
        train, held = hold_out(train, cfg.eval_holdout, cfg.seed)
    elif cfg.eval_file:
        held = loader.file(cfg.eval_file)
        keys = set(map(held.key, range(len(held))))
        if shared := keys.intersection(map(train.key, range(len(train)))):
            warn(f"the training data also holds {count(len(shared), 'prompt')} of the evaluation data.")
    epoch_size, demonstrations = None, train
    if cfg.replay:
        train, epoch_size = read_replay(Path(cfg.replay).expanduser(), loader)
    if cfg.max_steps and not train:
        raise UserError(
            "there is nothing to train on: give --train_file or --task, or --max_steps 0 to evaluate"
        )
    if not cfg.max_steps and not held:
        raise UserError("--max_steps 0 only evaluates, so it needs --eval_file or --eval_holdout")
    return train, held, epoch_size or len(train), demonstrations


def make_trainable(model: Transformer, cfg: "Config", trains: bool) -> Transformer | None:
    """Choose the weights to train, and the precision. Returns the KL reference: the model as it is now."""
    model.bfloat16_compute = cfg.dtype == "bfloat16"
    model.requires_grad_(not cfg.lora_r)
    shared: dict[int, object] = {}
    if isinstance(model.vision, Vision) and not cfg.train_vision_tower:
        model.vision.vision_model.requires_grad_(False)
        shared[id(model.vision.encoded)] = model.vision.encoded
    reference = None
    if cfg.beta:
        # It shares every frozen weight with the policy. With LoRA that is all: it is the policy without
        # its adapter. A sampler rank never runs it, so there it shares the rest too.
        shared |= {id(p): p for p in model.parameters() if not (p.requires_grad and trains)}
        reference = copy.deepcopy(model, shared)
    if cfg.lora_r:
        add_adapter(model, cfg.lora_r, cfg.lora_alpha, cfg.lora_target_modules, cfg.seed)
    if trains and cfg.max_steps:
        keep_gradients(model)
    return reference
