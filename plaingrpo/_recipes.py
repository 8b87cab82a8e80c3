"""The options that each built-in task brings. Flags override them."""

from typing import Any

_SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
_GSM8K = "hf://datasets/openai/gsm8k/main/{}-00000-of-00001.parquet"
_TINY = {
    "reward": ["exact"],
    "per_device_train_batch_size": 256,
    "per_device_eval_batch_size": 1024,
    "sampler_batch_size": 1024,
    "num_generations_eval": 4,
    "eval_greedy": True,
    "eval_steps": 50,
}

RECIPES: dict[str, dict[str, Any]] = {
    "sort": _TINY | {"max_completion_length": 6, "max_steps": 250, "learning_rate": 5e-4},
    "shapes": _TINY
    | {
        "max_completion_length": 4,
        "max_steps": 150,
        "learning_rate": 3e-4,
        "train_vision_tower": True,
    },
    "guess": _TINY
    | {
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
