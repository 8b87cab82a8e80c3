"""The one rule for options that the user has set, and that do nothing in this run."""

import os

import torch

from plaingrpo import Values
from plaingrpo.chat.chat import Chat
from plaingrpo.config import Config
from plaingrpo.config.options import as_flags, declared
from plaingrpo.config.presets import PRESETS
from plaingrpo.config.rules import READ_WITH
from plaingrpo.console import warn
from plaingrpo.data.replay import weighs_again

_OF_UPDATES = "learning_rate lr_scheduler_type warmup_steps num_train_epochs gradient_accumulation_steps"


def note_idle_options(cfg: Config, chat: Chat, found: Values) -> None:
    """`found` says whether the run has these things, which may also have come as arguments of `train`."""
    present = vars(cfg) | found
    kind: type = type(cfg)
    options = declared(kind)
    asks_what_is_right = found["eval_file"] or cfg.dynamic_sampling
    # Each case holds the options, whether they are idle, and the circumstance that makes them so.
    cases = [
        (_OF_UPDATES, cfg.sft_file and not cfg.max_steps, "without updates; the warm-up has --sft_ options"),
        ("chat_template_date", not chat.is_dated, "with a chat template that writes no date"),
        ("dynamic_sampling", cfg.replay, "in a replay, which samples nothing"),
        ("reward env", cfg.replay and not found["eval_file"], "in a replay, which has recorded rewards"),
        ("reward_weights", cfg.replay and not weighs_again(cfg), "to a replay's recorded rewards"),
        ("main_reward", not asks_what_is_right, "without --dynamic_sampling or an evaluation"),
        ("tf32", cfg.device == "cpu" or not torch.cuda.is_available(), "without CUDA"),
        ("fsdp", int(os.getenv("WORLD_SIZE", 1)) - cfg.sampler_ranks < 2, "with one trainer"),
        ("train_file", "train_dataset" in found, "beside train_dataset"),
        ("eval_file", "eval_dataset" in found, "beside eval_dataset"),
    ]
    for name, option in options.items():
        if option.serves:
            cases.append((name, not present[option.serves], f"without --{option.serves}"))
    for name, (other, values) in READ_WITH.items():
        cases.append((name, present[other] not in values, f"with {as_flags({other: present[other]})}"))

    recipe = cfg.recipes.get(cfg.task or "", {}) | PRESETS.get(cfg.like or "", {})
    for names, is_idle, circumstance in cases:
        for name in names.split():
            if is_idle and getattr(cfg, name) not in (options[name].default, recipe.get(name)):
                warn(f"--{name} does nothing {circumstance}.")
