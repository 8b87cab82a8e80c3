"""What comes before GRPO: a tiny task's warm-up as in grpo.py, or supervised steps on --sft_file."""

import copy
import math
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import nn

from plaingrpo import Json, UserError, out_of_memory
from plaingrpo.chat.chat import Chat
from plaingrpo.collate import collate, next_token_targets
from plaingrpo.config import Config
from plaingrpo.edits import refuse_edits
from plaingrpo.model import Transformer
from plaingrpo.models.opening import Loaded, make_trainable
from plaingrpo.ranks.ranks import ALONE, Ranks

_RATE = 2e-5

_Examples = list[Json]


@dataclass
class Steps:
    """The examples of each step on --sft_file. A run's journal has a subclass, which saves and restores."""

    batches: Collection[_Examples]

    def running(self, optimizer: torch.optim.Optimizer) -> AbstractContextManager[list[float]]:
        """Around all the steps. It gives the list of their losses, with those that are done already."""
        return nullcontext([])

    def updating(self) -> AbstractContextManager[None]:
        """Around the code that moves the weights."""
        return nullcontext()


def prepare(model: Transformer, demonstrations: Any, cfg: Config, ranks: Ranks = ALONE) -> list[float]:
    """Choose the weights to train, and warm the model up. Returns each step's loss."""
    losses = []
    if demonstrations and not cfg.sft_file:  # it stands in for pretraining, so it comes before any adapter
        losses = _pretrain(model, demonstrations, cfg)
    make_trainable(model, cfg, ranks.trains)  # adds LoRA, freezes a vision tower, sets the precision
    ranks.shard(model)
    if demonstrations and cfg.sft_file:
        losses = _fine_tune(model, demonstrations, cfg, ranks)
    return losses


def _pretrain(model: Transformer, batches: Collection[_Examples], cfg: Config) -> list[float]:
    rate = [cfg.sft_learning_rate] if cfg.sft_learning_rate else []
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # rounding depends on the thread count, and torchrun changes that
    try:
        return cfg.program.module.warm_up(model, batches, *rate)
    finally:
        torch.set_num_threads(threads)


def untouched(given: Any, cfg: Config) -> Any:
    """For `evaluate`: the model that was passed, or a copy of it where `prepare` would change it."""
    if not isinstance(given, tuple) or [*map(isinstance, given, (Transformer, Chat))] != [True, True]:
        return given  # None, or something that `open_model` refuses
    model, chat = given
    if cfg.sft_file:
        raise UserError(
            "evaluate leaves your model as it is, and sft_file would train it. "
            "Pass replace(cfg, sft_file=None), or warm the model up with train and max_steps=0."
        )
    if chat.source.is_built_in:  # it is tiny, and its task has a warm-up
        return Loaded(copy.deepcopy(model), chat)
    if cfg.lora_r:  # the copy gets the adapter, and shares the weights' memory
        shared = {id(p): nn.Parameter(p.detach(), p.requires_grad) for p in model.parameters()}
        return Loaded(copy.deepcopy(model, shared), chat)
    return given


@out_of_memory("--per_device_train_batch_size")
def _fine_tune(model: Transformer, batches: Any, cfg: Config, ranks: Ranks) -> list[float]:
    """As `warm_up` in grpo.py, but with the run's optimizer and clip, micro-batches and checkpoints."""
    refuse_edits(cfg, ["warm_up"], "--sft_file")
    grpo = cfg.program.module
    optimizer = grpo.make_optimizer(model, cfg)
    steps = batches if isinstance(batches, Steps) else Steps(batches)
    with steps.running(optimizer) as losses:
        for step, examples in islice(enumerate(steps.batches), len(losses), None):
            with grpo.mode(model, "train"):
                loss = _backward(model, examples, cfg, ranks)
            ranks.sum_gradients(model)
            norm = ranks.agree_on(nn.utils.clip_grad_norm_(model.parameters(), cfg.max_grad_norm or math.inf))
            if not math.isfinite(loss + norm):
                raise UserError(
                    f"step {step + 1} of the warm-up has loss {loss:g} and gradient norm {norm:g}, so it was "
                    "not applied. Lower --sft_learning_rate."
                )
            with steps.updating():
                share = grpo.warm_up_share(step, len(steps.batches))
                grpo.take_step(optimizer, (cfg.sft_learning_rate or _RATE) * share)
                losses.append(loss)
    return losses


def _backward(model: Transformer, examples: _Examples, cfg: Config, ranks: Ranks) -> float:
    """Add the gradient of the mean cross-entropy, a micro-batch at a time. Returns that mean."""
    tokens = int((next_token_targets(collate(examples, padding_free=True)) >= 0).sum())
    size = cfg.per_device_train_batch_size
    pieces = [examples[start : start + size] for start in range(0, len(examples), size)]
    mine = pieces[ranks.rank :: ranks.trainers] if ranks.trains else []
    total = torch.zeros(1, dtype=torch.float64)
    for piece in ranks.in_step(model, mine):
        loss = -cfg.program.module.example_log_probs(model, piece).sum() / tokens
        loss.backward()
        total += loss.item()
    return float(ranks.sum(total))
