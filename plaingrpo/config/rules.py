"""The rules between options: what is refused, what gets a note, and how a batch must divide."""

import math
import os
import re

from plaingrpo import UserError
from plaingrpo.config.fields import Fields
from plaingrpo.config.options import as_list, declared
from plaingrpo.config.presets import PRESET_NOTES
from plaingrpo.console import count, excerpt, warn

_CLASHES = [
    ("steps_per_generation", "generation_batch_size", "each fixes the other"),
    ("eval_file", "eval_holdout", "each names the evaluation data"),
    ("prompt_column", "prompt_template", "each names the prompt"),
    ("chat_template", "chat_template_path", "each names the template"),
    ("sync_ref_model", "lora_r", "with LoRA the reference is the frozen base model"),
    ("train_vision_tower", "lora_r", "an adapter cannot hold the tower's weights"),
    ("explain", "resume", "to explain a trained model, give its final/ folder as --model"),
]
# Each of these options is read only while another option has one of the listed values.
_CLIPPED = ("grpo", "dapo", "dr_grpo", "bnpo")
READ_WITH: dict[str, tuple[str, tuple[object, ...]]] = {
    "epsilon": ("loss_type", (*_CLIPPED, "dppo")),
    "epsilon_high": ("loss_type", (*_CLIPPED, "dppo", "cispo")),
    "delta": ("loss_type", _CLIPPED),
    "cispo_floor": ("loss_type", ("cispo",)),
    "sapo_temperature_pos": ("loss_type", ("sapo",)),
    "sapo_temperature_neg": ("loss_type", ("sapo",)),
    "dppo_kl_coef": ("loss_type", ("dppo",)),
    "std_epsilon": ("scale_rewards", ("group", "batch")),
    "scale_rewards": ("multi_objective_aggregation", ("sum_then_normalize",)),
    "vllm_importance_sampling_correction": ("use_sampler_logps", (False,)),
    "warmup_steps": ("lr_scheduler_type", ("linear", "cosine", "cosine_with_min_lr", "constant_with_warmup")),
}
_IS_NO_PLAIN_PATH = re.compile(r"^hf://|[*?[#]")  # on the hub, a glob, or a split in a folder
_MOST_COMPLETIONS = 10**7  # in an update or a generation batch


def refuse_contradictions(cfg: Fields) -> None:
    for name, option in declared(type(cfg)).items():  # type: ignore[arg-type]
        if option.needs and getattr(cfg, name) and not getattr(cfg, option.needs):
            raise UserError(f"--{name} does nothing without --{option.needs}: set both, or neither")
    for name, other, reason in _CLASHES:
        if getattr(cfg, name) and getattr(cfg, other):
            raise UserError(f"give --{name} or --{other}, not both: {reason}")

    if not _scheduler_kwargs_fit(cfg):
        raise UserError(
            "--lr_scheduler_kwargs goes with --lr_scheduler_type cosine_with_min_lr, which needs either "
            """'{"min_lr": 1e-7}' or '{"min_lr_rate": 0.1}', with a number from 0 up, not in quotes. """
            f"You have {cfg.lr_scheduler_type} and {excerpt(repr(cfg.lr_scheduler_kwargs))}"
        )
    low = cfg.vllm_importance_sampling_clip_min
    high = cfg.vllm_importance_sampling_clip_max
    if low and high and low >= high:
        raise UserError("--vllm_importance_sampling_clip_min must be below its clip_max")
    if cfg.kl_in == "advantages" and (cfg.kl_estimator != "k1" or cfg.kl_normalizer):
        raise UserError("--kl_in advantages needs --kl_estimator k1, and has no --kl_normalizer")


def _scheduler_kwargs_fit(cfg: Fields) -> bool:
    kwargs = cfg.lr_scheduler_kwargs or {}
    if cfg.lr_scheduler_type != "cosine_with_min_lr":
        return not kwargs
    if list(kwargs) not in (["min_lr"], ["min_lr_rate"]):
        return False
    [floor] = kwargs.values()
    return type(floor) in (int, float) and floor >= 0


def refuse_missing_files(cfg: Fields) -> None:
    names = ["train_file", "eval_file", "sft_file", "replay"]
    if cfg.replay and not cfg.eval_holdout:  # then the training data is never read
        names.remove("train_file")
    for name in names:
        for path in as_list(getattr(cfg, name)):
            if not _IS_NO_PLAIN_PATH.search(path) and not os.path.exists(os.path.expanduser(path)):
                raise UserError(f"--{name} {excerpt(path, 300)}: there is no such file")


def note_surprises(cfg: Fields) -> None:
    """Options that work together, but not as their names suggest."""
    if cfg.like in PRESET_NOTES:
        warn(PRESET_NOTES[cfg.like])
    if cfg.loss_type == "cispo" and cfg.epsilon_high is not None and cfg.epsilon_high <= 1:
        warn(f"as in TRL, cispo's cap is --epsilon_high itself: {cfg.epsilon_high:g} caps nearly all.")


def fitting_batch_size(cfg: Fields, ranks: int) -> int:
    """A per_device_train_batch_size with which the completions that are sampled at once make whole groups."""
    size = cfg.per_device_train_batch_size
    group = cfg.num_generations
    on_all_ranks = size * ranks
    product = f"batch size {size} × {count(ranks, 'rank')} = {on_all_ranks}"
    micro_batches = max(cfg.gradient_accumulation_steps, cfg.steps_per_generation or 0)
    if on_all_ranks * micro_batches > _MOST_COMPLETIONS:
        raise UserError(
            f"{product}, × {micro_batches} micro-batches is over {_MOST_COMPLETIONS:,} completions"
        )

    steps = cfg.steps_per_generation or cfg.gradient_accumulation_steps
    sampled = cfg.generation_batch_size or on_all_ranks * steps
    unit = math.lcm(on_all_ranks, group)
    if sampled % unit == 0:
        return size
    if not (cfg.generation_batch_size or cfg.steps_per_generation):
        warn(
            f"{product}, × accumulation {steps} is no multiple of num_generations {group}, "
            f"so per_device_train_batch_size is set to {group}."
        )
        return group

    raise UserError(
        f"a generation batch has {sampled} completions, but needs a multiple of {unit}, to be divided by "
        f"num_generations {group} and by {product}. Change --generation_batch_size or --steps_per_generation."
    )
