"""Checks options, and layers them: defaults, then a task's recipe, a saved config, and what was given.

The options are declared once, as `Config` in grpo.py. They are read here from its source, which also
gives their comments as help, and spares --help and a mistyped flag the wait for torch.
"""

import ast
import difflib
import importlib.util
import json
import math
import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from plaingrpo import UserError
from plaingrpo._recipes import RECIPES

FORMAT_VERSION = 1  # of a run folder: its config, logs and checkpoints

_NOT_OPTIONS = ("format_version", "versions", "inputs", "ranks", "derived")  # the rest of config.json
_INSTEAD = {
    "bf16": "use --dtype bfloat16",
    "fp16": "use --dtype bfloat16",
    "use_cpu": "use --device cpu",
    "gradient_checkpointing": "use --activation_checkpointing",
    "warmup_ratio": "a --warmup_steps below 1 is a share of the run",
    "resume_from_checkpoint": "use --resume with --output_dir",
    "model_name_or_path": "use --model",
    "report_to": "log the records that plaingrpo.grpo.train yields",
}
_RANGES: list[tuple[str, Callable[[float], bool], str]] = [
    (
        "at least 1",
        lambda x: x >= 1,
        "max_prompt_length max_completion_length sampler_batch_size ref_model_sync_steps num_iterations "
        "per_device_train_batch_size gradient_accumulation_steps steps_per_generation generation_batch_size "
        "num_generations_eval per_device_eval_batch_size save_total_limit max_turns ddp_timeout",
    ),
    ("at least 2, since a group needs something to compare", lambda x: x >= 2, "num_generations"),
    ("above 0", lambda x: x > 0, "temperature delta num_train_epochs lora_alpha"),
    ("at least 1e-30, or it may round to 0", lambda x: x >= 1e-30, "adam_epsilon"),
    (
        "at least 0",
        lambda x: x >= 0,
        "top_k epsilon epsilon_high beta learning_rate weight_decay max_grad_norm lora_r sampler_ranks",
    ),
    ("above 0 and at most 1", lambda x: 0 < x <= 1, "top_p ref_model_mixup_alpha"),
    ("at least 0 and below 1", lambda x: 0 <= x < 1, "adam_beta1 adam_beta2"),
    (
        "a whole number, or a share below 1",
        lambda x: x >= 0 and (x < 1 or x % 1 == 0),
        "warmup_steps eval_holdout",
    ),
    (
        "a whole number above 0, or a share below 1",
        lambda x: x > 0 and (x < 1 or x % 1 == 0),
        "logging_steps save_steps eval_steps",
    ),
    ("at least 0, or -1 to count epochs", lambda x: x >= -1, "max_steps"),
    ("from 0 to 2**63 - 1", lambda x: 0 <= x < 2**63, "seed"),
]
_NEEDS = {  # an option that would do nothing without another
    "sync_ref_model": "beta",
    "lora_alpha": "lora_r",
    "lora_target_modules": "lora_r",
    "sampler_dtype": "sampler_ranks",
}
_CLASHES = [
    ("steps_per_generation", "generation_batch_size", "each fixes the other"),
    ("eval_file", "eval_holdout", "each names the evaluation data"),
    ("prompt_column", "prompt_template", "each names the prompt"),
    ("sync_ref_model", "lora_r", "with LoRA the reference is the frozen base model"),
    ("train_vision_tower", "lora_r", "an adapter cannot hold the tower's weights"),
    ("explain", "resume", "to explain a trained model, give its final/ folder as --model"),
]


class Option(NamedTuple):
    topic: str
    kind: str  # bool, int, float, str, list[str], list[float] or dict[str, Any]
    choices: tuple[str, ...]
    optional: bool
    default: Any
    help: str


@cache
def declared() -> dict[str, Option]:
    spec = importlib.util.find_spec("plaingrpo.grpo")
    assert spec is not None and spec.origin is not None
    source = Path(spec.origin).read_text(encoding="utf-8")
    lines, topic, found = source.splitlines(), "", {}
    [config] = (node for node in ast.parse(source).body if getattr(node, "name", "") == "Config")
    for node in config.body if isinstance(config, ast.ClassDef) else []:
        if isinstance(node, ast.AnnAssign) and node.value and node.end_lineno:
            if (above := lines[node.lineno - 2].strip()).startswith("# "):
                topic = above[2:]
            kind, optional, _ = ast.unparse(node.annotation).partition(" | None")
            choices = tuple(ast.literal_eval(kind[7:])) if kind.startswith("Literal") else ()
            comment = lines[node.end_lineno - 1].partition("  # ")[2]
            default = ast.literal_eval(node.value)
            option = Option(topic, "str" if choices else kind, choices, bool(optional), default, comment)
            found[ast.unparse(node.target)] = option
    return found


def refuse(name: str) -> UserError:
    close = difflib.get_close_matches(name, declared(), 1, 0.8)
    hint = _INSTEAD.get(name) or (f"did you mean --{close[0]}?" if close else "--help lists the options")
    return UserError(f"--{name} is not an option of plaingrpo: {hint}")


def _fits(value: Any, kind: str) -> bool:
    if kind.startswith("list["):
        return type(value) is list and bool(value) and all(_fits(x, kind[5:-1]) and x != "" for x in value)
    if kind == "float":
        return type(value) is int or (isinstance(value, float) and math.isfinite(value))
    return kind.startswith(type(value).__name__)


def _checked(options: dict[str, Any]) -> dict[str, Any]:
    checked: dict[str, Any] = {}
    for name, value in options.items():
        if (option := declared().get(name)) is None:
            raise refuse(name)
        if name == "scale_rewards":  # TRL's older spelling
            value = {"true": "group", "false": "none"}.get(str(value).lower(), value)
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if option.kind.startswith("list[") and isinstance(value, (str, tuple)):
            value = [value] if isinstance(value, str) else list(value)
        if value is None:  # None means "not set"
            checked |= {name: None} if option.optional else {}
            continue
        if option.choices and value not in option.choices:
            raise UserError(f"--{name} must be one of {', '.join(option.choices)}, not {value!r}")
        if not _fits(value, option.kind):
            kind = "a finite number" if option.kind == "float" else f"of type {option.kind}"
            raise UserError(f"--{name} must be {kind}, not {value!r}")
        for words, holds, names in _RANGES:
            if name in names.split() and not holds(value):
                raise UserError(f"--{name} must be {words}; it is {value}")
        checked[name] = float(value) if option.kind == "float" else value
    return checked


def read_config(path: Path) -> dict[str, Any]:
    try:
        saved = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read the config {path}: {error}") from error
    if not isinstance(saved, dict):
        raise UserError(f"the config {path} must hold one JSON object")
    if saved.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise UserError(f"{path} has format version {saved['format_version']}: it needs a newer plaingrpo")
    return saved


def _saved_options(saved: dict[str, Any]) -> dict[str, Any]:
    dropped = {*_NOT_OPTIONS, *saved.get("derived", ()), "output_dir", "resume"}
    return _checked({name: value for name, value in saved.items() if name not in dropped})


def _resumed_options(folder: str | None, given: dict[str, Any]) -> dict[str, Any]:
    """A run's own options. On another number of ranks, the batch flags follow to keep the global batch."""
    if folder is None:
        raise UserError("--resume needs the run's folder as --output_dir")
    if not Path(folder, "config.json").is_file():
        raise UserError(f"there is no run to resume in {folder}: check the path, or start without --resume")
    saved = read_config(Path(folder, "config.json"))
    options, world = _saved_options(saved), int(os.environ.get("WORLD_SIZE", 1))
    if options.get("sampler_ranks", 0) >= world:
        options["sampler_ranks"] = 0
    then, now = saved.get("ranks", 1), world - (options | given).get("sampler_ranks", 0)
    size, steps = "per_device_train_batch_size", "gradient_accumulation_steps"
    if then != now > 0 and size not in given and steps not in given:
        options |= {"steps_per_generation": None, "generation_batch_size": saved["generation_batch_size"]}
        if divisible := [name for name in (steps, size) if options[name] * then % now == 0]:
            options[divisible[0]] = options[divisible[0]] * then // now
    return options


def _over(base: dict[str, Any], top: dict[str, Any]) -> dict[str, Any]:
    """`top` over `base`. An option also displaces a lower layer's other way of saying the same thing."""
    rivals = [("num_train_epochs", "max_steps")]
    rivals += [pair for a, b, _ in _CLASHES[:3] for pair in ((a, b), (b, a))]
    displaced = {rival for name, rival in rivals if top.get(name)}
    return {name: value for name, value in base.items() if name not in displaced} | top


def resolve(given: dict[str, Any], config: str | None = None, demo: bool = False) -> dict[str, Any]:
    """Every option's value. With `demo`, a run that names no data gets the sort task."""
    given = _checked(given)
    if config is not None:
        if given.get("resume"):
            given.setdefault("output_dir", str(Path(config).parent))
        else:
            given = _over(_saved_options(read_config(Path(config))), given)
    if given.get("resume"):
        given = _over(_resumed_options(given.get("output_dir"), given), given)
    named = [given.get(name) for name in ("task", "train_file", "eval_file")]
    if demo and not any(named) and not (given.get("replay") and given.get("model")):
        given["task"] = "sort"
    recipe = RECIPES[given["task"]] if given.get("task") else {}
    if given.get("train_file") or given.get("replay"):  # the recipe's data and length go with its own data
        recipe = {name: value for name, value in recipe.items() if name not in ("train_file", "eval_file")}
    if given.get("replay"):
        recipe.pop("max_steps", None)
    values = {name: option.default for name, option in declared().items()} | _over(recipe, given)

    for name, other in _NEEDS.items():
        if values[name] and not values[other]:
            raise UserError(f"--{name} does nothing without --{other}: set both, or neither")
    for name, other, reason in _CLASHES:
        if values[name] and values[other]:
            raise UserError(f"give --{name} or --{other}, not both: {reason}")
    return values
