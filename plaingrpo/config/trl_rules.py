"""The rules by which TRL's options become ours. The table in trl.py says which has which."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from plaingrpo import Values
from plaingrpo.config.reading import read_config
from plaingrpo.run_folder import disk

# From an option's value and all that was given, to our options. {} asks for nothing new.
# None refuses it, for the table's reason.
Rule = Callable[[Any, Values], Values | None]

NEVER = 10**9  # updates
NO = ("no", False)  # YAML reads a bare no as false
_PEFT_DEFAULTS = {"lora_r": 16, "lora_alpha": 32, "lora_target_modules": ["q_proj", "v_proj"]}
_TRL_REWARDS = {  # the names that TRL's script knows
    "accuracy_reward": "trl.rewards.accuracy_reward",
    "reasoning_accuracy_reward": "trl.rewards.reasoning_accuracy_reward",
    "think_format_reward": "trl.rewards.think_format_reward",
    "get_soft_overlong_punishment": "plaingrpo.rewards.trl.soft_overlong_punishment_reward",
}
_FSDP_WORDS = {"full_shard", "shard_grad_op", "hybrid_shard", "hybrid_shard_zero2", "no_shard", "auto_wrap"}
_FSDP_REFUSED = {"cpu_offload", "offload_params", "xla"}

# ---------------------------------------------------------------------------- rules that many options share


def accept(_value: Any, _given: Values) -> Values:
    return {}


def only(*accepted: Any) -> Rule:
    return lambda value, _: {} if value in accepted else None


def renamed(name: str) -> Rule:
    return lambda value, _: {name: value}


def switch(on: Values, off: Values) -> Rule:
    def rule(value: Any, _given: Values) -> Values | None:
        if value not in (True, False):
            return None
        return on if value else off

    return rule


def strategy(kind: str) -> Rule:
    """For logging_strategy, eval_strategy and save_strategy."""
    steps = f"{kind}_steps"

    def rule(value: Any, given: Values) -> Values | None:
        if value == "epoch":
            return {f"{kind}_each_epoch": True}
        if value == "steps" and kind == "eval":  # by default, TRL evaluates as often as it logs
            return {steps: given.get(steps) or given.get("logging_steps", 10)}
        if value == "steps":
            return {}
        if value in NO:
            return {steps: None if kind == "eval" else NEVER}
        return None

    return rule


# ---------------------------------------------------------------------------- one option each


def dtype(value: Any, _given: Values) -> Values:
    return {} if value == "auto" else {"dtype": value}


def model_init_kwargs(kwargs: Any, _given: Values) -> Values | None:
    ours = {"dtype": "dtype", "torch_dtype": "dtype", "revision": "model_revision"}
    idle = ("attn_implementation", "trust_remote_code", "use_cache")
    if not isinstance(kwargs, dict) or kwargs.keys() - {*ours, *idle}:
        return None
    return {ours[name]: value for name, value in kwargs.items() if name in ours and value != "auto"}


def warmup_ratio(share: Any, _given: Values) -> Values | None:
    if share == 0:
        return {}
    return {"warmup_steps": share} if type(share) is float and share < 1 else None


def use_peft(is_on: Any, given: Values) -> Values | None:
    """TRL's own defaults, and the projections that peft picks in these models."""
    if not isinstance(is_on, bool):
        return None
    if is_on and given.get("lora_r") != 0:
        return {name: value for name, value in _PEFT_DEFAULTS.items() if not given.get(name)}
    return {"lora_r": 0, "lora_alpha": None, "lora_target_modules": None}


def resume_from_checkpoint(value: Any, given: Values) -> Values | None:
    """Only a run's newest checkpoint can be resumed."""
    if isinstance(value, bool):
        return {"resume": True} if value else {}
    path = Path(os.path.expanduser(str(value)))
    if disk.checkpoints(path.parent)[-1:] != [path]:
        return None
    output_dir = Path(os.path.expanduser(str(given.get("output_dir"))))
    if output_dir.resolve() == path.parent.resolve():
        return {"resume": True}
    return {"resume": True, "output_dir": str(path.parent)}


def dataset_prompt_column(value: Any, _given: Values) -> Values:
    """open-r1 makes a user's turn of the column's text. For the column `prompt`, that takes us a template."""
    return {"prompt_template": "{prompt}"} if value == "prompt" else {"prompt_column": value}


def dataset(_value: Any, given: Values) -> Values | None:
    """All four of dataset_name, dataset_config and the two splits, taken together."""
    name = given.get("dataset_name")
    if not name:
        return None
    path = os.path.expanduser(str(name))
    if os.path.isfile(path):
        return {"train_file": name}

    place = name if os.path.isdir(path) else f"hf://datasets/{name}"
    config = given.get("dataset_config") or ""
    files = {"train_file": f"{place}#{config}/{given.get('dataset_train_split') or 'train'}"}
    if given.get("eval_strategy") is None:
        evaluates = "dataset_test_split" in given
    else:
        evaluates = given["eval_strategy"] not in NO
    if evaluates and not (given.get("eval_file") or given.get("eval_holdout")):
        files["eval_file"] = f"{place}#{config}/{given.get('dataset_test_split') or 'test'}"
    return files


def reward_funcs(value: Any, given: Values) -> Values | None:
    """TRL's own rewards, or dotted paths to functions. --reward replaces them all."""
    if given.get("reward"):
        return {"reward": given["reward"]}
    specs = []
    for name in value if isinstance(value, list) else [value]:
        path = _TRL_REWARDS.get(str(name), str(name))
        module, dot, function = path.rpartition(".")
        if not dot:
            return None
        specs.append(f"{module}:{function}")
    return {"reward": specs}


def report_to(value: Any, _given: Values) -> Values:
    return {"report_to": None if value in ("none", ["none"], []) else value}


def max_tool_calling_iterations(rounds: Any, _given: Values) -> Values | None:
    return {"max_turns": rounds + 1} if type(rounds) is int else None


def fsdp(value: Any, _given: Values) -> Values | None:
    """A switch, or words such as "full_shard auto_wrap", in one text or as a list."""
    if isinstance(value, bool):
        return {"fsdp": value}
    text = " ".join(map(str, value)) if isinstance(value, list) else str(value)
    words = set(text.lower().split())
    return {"fsdp": bool(words) and "no_shard" not in words} if words <= _FSDP_WORDS else None


def fsdp_config(value: Any, given: Values) -> Values | None:
    """A mapping, or a file that holds one. TRL reads it only under fsdp. How to shard changes no number."""
    if not value or not given.get("fsdp"):
        return {}
    settings = read_config(Path(os.path.expanduser(value))) if isinstance(value, str) else value
    if not isinstance(settings, dict):
        return None
    on = {str(key).removeprefix("fsdp_") for key, x in settings.items() if x and str(x).lower() != "false"}
    if on & _FSDP_REFUSED:
        return None
    return {"activation_checkpointing": True} if "activation_checkpointing" in on else {}
