"""The rules by which TRL's options become ours. The table in _trl.py says which has which."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from plaingrpo import UserError
from plaingrpo.config._options import Values
from plaingrpo.config._reading import read_config

# From an option's value and all that was given, to our options. {} asks for nothing new.
# None refuses it for the table's reason, and a UserError for a reason of its own.
Rule = Callable[[Any, Values], Values | None]

NEVER = 10**9  # updates
_NO = ("no", False)  # YAML reads a bare no as false
_PEFT_DEFAULTS = {"lora_r": 16, "lora_alpha": 32, "lora_target_modules": ["q_proj", "v_proj"]}
_TRL_REWARDS = ("accuracy_reward", "reasoning_accuracy_reward", "think_format_reward")
_FSDP_WORDS = ("full_shard", "shard_grad_op", "hybrid_shard", "hybrid_shard_zero2", "no_shard", "auto_wrap")
_FSDP_TUNING = (
    "version auto_wrap_policy transformer_layer_cls_to_wrap min_num_params reshard_after_forward "
    "sharding_strategy state_dict_type cpu_ram_efficient_loading sync_module_states use_orig_params "
    "forward_prefetch backward_prefetch backward_prefetch_policy limit_all_gathers"
).split()
_FSDP_ONLY_OFF = (
    "cpu_offload",
    "offload_params",
    "xla",
    "xla_fsdp_v2",
    "xla_fsdp_grad_ckpt",
    "xla_fsdp_settings",
)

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
        if value in _NO:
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


def lora_dropout(rate: Any, given: Values) -> Values | None:
    """TRL reads it only under use_peft."""
    return None if rate != 0 and given.get("use_peft") else {}


def resume_from_checkpoint(value: Any, given: Values) -> Values | None:
    """Only a run's newest checkpoint can be resumed."""
    if isinstance(value, bool):
        return {"resume": True} if value else {}
    path = Path(os.path.expanduser(str(value)))
    matches = [re.fullmatch(r"checkpoint-(\d+)", other.name) for other in path.parent.glob("checkpoint-*")]
    steps = [int(match[1]) for match in matches if match]
    if not steps or path.name != f"checkpoint-{max(steps)}":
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
        evaluates = given["eval_strategy"] not in _NO
    if evaluates and not (given.get("eval_file") or given.get("eval_holdout")):
        files["eval_file"] = f"{place}#{config}/{given.get('dataset_test_split') or 'test'}"
    return files


def reward_funcs(value: Any, given: Values) -> Values | None:
    """TRL's own rewards, or dotted paths to functions. --reward replaces them all."""
    if given.get("reward"):
        return {"reward": given["reward"]}
    specs = []
    for name in value if isinstance(value, list) else [value]:
        path = f"trl.rewards.{name}" if name in _TRL_REWARDS else str(name)
        module, dot, function = path.rpartition(".")
        if not dot:
            return None
        specs.append(f"{module}:{function}")
    return {"reward": specs}


def report_to(value: Any, _given: Values) -> Values:
    return {"report_to": None if value in ("none", ["none"], []) else value}


def max_tool_calling_iterations(rounds: Any, _given: Values) -> Values | None:
    return {"max_turns": rounds + 1} if type(rounds) is int else None


def data_seed(seed: Any, given: Values) -> Values | None:
    return {} if seed == given.get("seed", 42) else None


def fsdp(value: Any, _given: Values) -> Values | None:
    """A switch, or the older words such as "full_shard auto_wrap", in one text or as a list."""
    if isinstance(value, bool):
        return {"fsdp": value}
    if not isinstance(value, (str, list)):
        return None
    words = value.lower().split() if isinstance(value, str) else [str(word).lower() for word in value]
    if "offload" in words:
        raise UserError("nothing is offloaded to the CPU, so leave out offload")
    if any(word not in _FSDP_WORDS for word in words):
        return None
    return {"fsdp": bool(words) and "no_shard" not in words}


def fsdp_config(value: Any, given: Values) -> Values | None:
    """A mapping, or a file that holds one. TRL reads it only under fsdp."""
    if not value or not given.get("fsdp"):
        return {}
    settings = read_config(Path(os.path.expanduser(value))) if isinstance(value, str) else value
    if not isinstance(settings, dict):
        return None
    ours = {}
    for key, setting in settings.items():
        name = str(key).removeprefix("fsdp_")
        is_on = bool(setting) and str(setting).lower() != "false"
        if name == "activation_checkpointing":
            if is_on:
                ours["activation_checkpointing"] = True
        elif name in _FSDP_ONLY_OFF:
            if is_on:
                raise UserError(f"there is no offloading to the CPU and no XLA, so leave out {key}")
        elif name not in _FSDP_TUNING:
            raise UserError(f"{key} is no setting of FSDP that we know, so leave it out")
    return ours
