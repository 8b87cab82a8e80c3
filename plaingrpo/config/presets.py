"""Named sets of options: other trainers' objectives for --like, and the built-in tasks' recipes."""

from dataclasses import fields

from plaingrpo.config.options import Values
from plaingrpo.program import Program

_PLAIN_KL: Values = {"use_bias_correction_kl": False}
_CAPPED_KL: Values = {**_PLAIN_KL, "kl_cap": 10.0}

# Each trainer's default objective, at the version that docs/objectives.md names, as a change from ours.
# A preset is a baseline, so it never follows a new version of its trainer. That gets a new name.
PRESETS: dict[str, Values] = {
    "verl": {"normalizer": "micro_batch", "std_epsilon": 1e-6, "delta": 3.0, "beta": 0.001, **_CAPPED_KL},
    "verl_0_9": {"std_epsilon": 1e-6, "delta": 3.0, "beta": 0.001, **_CAPPED_KL},
    "skyrl": {"std_epsilon": 1e-6, "beta": 0.001, "kl_normalizer": "sequence", **_CAPPED_KL},
    "slime": {"loss_type": "grpo", "std_epsilon": 1e-6},
    "open_instruct": {
        "scale_rewards": "none",
        "epsilon_high": 0.272,
        "beta": 0.05,
        "vllm_importance_sampling_correction": True,
        "vllm_importance_sampling_mode": "token_truncate",
        "vllm_importance_sampling_clip_max": 2.0,
        "drop_tied_groups": True,
        **_PLAIN_KL,
    },
    "nemo_rl": {
        "baseline": "leave_one_out",
        "std_type": "leave_one_out",
        "std_epsilon": 1e-6,
        "beta": 0.01,
        "kl_estimator": "k3+",
        **_CAPPED_KL,
    },
    "prime_rl": {
        "loss_type": "dppo",
        "scale_rewards": "none",
        "use_sampler_logps": True,
        "drop_tied_groups": True,
    },
    "openrlhf": {
        "std_epsilon": 1e-9,
        "beta": 0.01,
        "kl_in": "advantages",
        "kl_estimator": "k1",
        **_CAPPED_KL,
    },
    "paper": {"loss_type": "grpo", "beta": 0.04, **_PLAIN_KL},
    "dapo": {"epsilon_high": 0.28, "dynamic_sampling": True},
    "dr_grpo": {"loss_type": "dr_grpo", "scale_rewards": "none"},
}
PRESET_NOTES = {
    "verl": "--like verl is verl at commit b178a3cd5, which takes a mean of micro-batch means. "
    "verl 0.9 takes the mean over all tokens: for that, give --like verl_0_9."
}

_SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
_GSM8K = "hf://datasets/openai/gsm8k/main/{}-00000-of-00001.parquet"
_SCORED_EXACTLY: Values = {"reward": ["exact"], "per_device_eval_batch_size": 1024, "eval_greedy": True}
_TINY_TASK: Values = {
    **_SCORED_EXACTLY,
    "per_device_train_batch_size": 256,
    "sampler_batch_size": 1024,
    "num_generations_eval": 4,
    "eval_steps": 50,
}
_RECIPES: dict[str, Values] = {
    "shapes": {
        **_TINY_TASK,
        "max_completion_length": 4,
        "max_steps": 150,
        "learning_rate": 3e-4,
        "train_vision_tower": True,
    },
    "guess": {
        **_TINY_TASK,
        "env": "higher_or_lower",
        "max_turns": 3,
        "max_completion_length": 2,
        "num_generations": 16,
        "per_device_train_batch_size": 112,
        "num_generations_eval": 64,
        "max_steps": 300,
        "learning_rate": 5e-4,
    },
    "addition": {
        "model": _SMOLLM,
        "system_prompt": "",
        "reward": ["numeric_and_finished"],
        "max_completion_length": 16,
        "num_generations": 4,
        "per_device_train_batch_size": 32,
        "max_steps": 44,
        "learning_rate": 8e-6,
        "logging_steps": 4,
        "num_generations_eval": 2,
        "per_device_eval_batch_size": 64,
        "eval_greedy": True,
    },
    "gsm8k": {
        "model": _SMOLLM,
        "train_file": _GSM8K.format("train"),
        "eval_file": _GSM8K.format("test"),
        "reward": ["numeric"],
        "max_completion_length": 256,
        "gradient_accumulation_steps": 4,
        "max_steps": 200,
        "num_generations_eval": 1,
        "per_device_eval_batch_size": 64,
    },
}


def recipes_of(program: Program) -> dict[str, Values]:
    """The built-in tasks' recipes. That of sort is what the program sets in SORT."""
    sort = program.head.SORT
    values = {field.name: getattr(sort, field.name) for field in fields(sort)}
    chosen = {field.name: values[field.name] for field in fields(sort) if values[field.name] != field.default}
    # Without skipping, its micro-batches are those of `python grpo.py`, and so is every last bit.
    return {"sort": chosen | _SCORED_EXACTLY | {"skip_tied_groups": False}} | _RECIPES
