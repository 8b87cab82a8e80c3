"""Writes the golden runs: whole runs of `train` in float64, which are the same on every machine."""

import contextlib
import html
import io
import itertools
import json
import random
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from plaingrpo import grpo
from plaingrpo.chat.source import Source
from plaingrpo.config import Config
from plaingrpo.models.lora import save_adapter
from plaingrpo.models.opening import make_trainable, open_model
from plaingrpo.models.tiny import character_model
from plaingrpo.models.weights import load_model, save_model

_DIGITS = "01234"
_MODEL = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": len(_DIGITS) + 3,  # with <eos>, <unk> and =
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "eos_token_id": 0,
    "bos_token_id": None,
    "pad_token_id": None,
}
_TEMPLATE = (
    "{% for m in messages %}{{ m.content }}{{ eos_token if m.role == 'assistant' else '=' }}{% endfor %}"
)
_GRID = 128  # every starting weight is a multiple of 1 / 128, which even bfloat16 holds exactly
_SPREAD = 0.4

_TASK_FILE = "golden_task.py"
_TASK = '''\
"""The reward and the environment of a golden run."""


def recall(prompts, completions, **_):
    """The share of the prompt's digits that the last answer holds."""
    rewards = []
    for prompt, completion in zip(prompts, completions):
        answer = completion if isinstance(completion, str) else completion[-1]["content"]
        digits = set(prompt) - {"="}
        rewards.append(len(digits & set(answer)) / len(digits))
    return rewards


def remind(row, conversation):
    """Ends the episode if the answer holds every digit of the prompt, and else names those it lacks."""
    missing = set(row["prompt"]) - {"="} - set(conversation[-1]["content"])
    return "".join(sorted(missing)) or None
'''

_COMMON: dict[str, Any] = {
    "dtype": "float64",
    "device": "cpu",
    "kernels": "plain",
    "max_steps": 20,
    "num_generations": 4,
    "per_device_train_batch_size": 16,
    "max_completion_length": 5,
    "learning_rate": 0.005,
    "logging_steps": 1,
    "save_steps": 1,  # so that the weights after every update are there to compare with
    "disable_tqdm": True,
}
RUNS: dict[str, dict[str, Any]] = {
    "defaults": {},
    "paper": {"like": "paper", "num_iterations": 2, "warmup_steps": 3, "weight_decay": 0.1},
    "episodes": {"max_turns": 3, "lora_r": 4, "lora_target_modules": ["q_proj", "v_proj", "up_proj"]},
}


def _starting_weight(name: str, shape: torch.Size) -> Tensor:
    """Python's `random` is the same everywhere, whereas `torch.randn` differs from one CPU to another."""
    generator = random.Random(name)
    uniform = torch.tensor([generator.random() for _ in range(shape.numel())], dtype=torch.float64)
    noise = (_SPREAD * _GRID * (2 * uniform - 1)).round() / _GRID
    is_norm = len(shape) == 1
    return noise.view(shape) + (1 if is_norm else 0)


def _write_start(folder: Path) -> None:
    files = character_model(_DIGITS).files
    files |= {"config.json": json.dumps(_MODEL).encode(), "chat_template.jinja": _TEMPLATE.encode()}
    source = Source("the golden runs' model", files)
    model = load_model(source, torch.float64, torch.device("cpu"))
    weights = {name: _starting_weight(name, p.shape) for name, p in model.named_parameters()}
    save_model(model, weights, source, folder)


def _write_rows(path: Path) -> None:
    """Prompts of two and three digits, so that a batch needs padding."""
    prompts = [*itertools.permutations(_DIGITS, 2), *itertools.permutations(_DIGITS, 3)]
    lines = [json.dumps({"prompt": "".join(digits) + "="}) + "\n" for digits in prompts]
    path.write_text("".join(lines))


def _write_starting_adapter(cfg: Config, start: Path) -> None:
    """The adapter that the run makes from its seed. Another trainer would draw a different one."""
    model, chat = open_model(cfg)
    make_trainable(model, cfg)
    save_adapter(model, chat.source, (str(start), None), start / "adapter")


def _write_run(folder: Path, options: dict[str, Any]) -> None:
    _write_start(folder / "start")
    _write_rows(folder / "train.jsonl")
    (folder / _TASK_FILE).write_text(_TASK)
    cfg = Config(
        **_COMMON | options,
        model=str(folder / "start"),
        train_file=str(folder / "train.jsonl"),
        reward=[f"{folder / _TASK_FILE}:recall"],
        env=f"{folder / _TASK_FILE}:remind" if "max_turns" in options else None,
        output_dir=str(folder),
    )
    if cfg.lora_r:
        _write_starting_adapter(cfg, folder / "start")
    with contextlib.redirect_stdout(io.StringIO()):
        list(grpo.train(cfg))


def write_runs(draft: Path, folder: Path) -> list[str]:
    """Write the runs into `draft`/runs/. The caller then renames `draft` to `folder`. Returns their names."""
    for name, options in RUNS.items():
        _write_run(draft / "runs" / name, options)
    # The configs and the report hold absolute paths, which must lead somewhere after the renaming.
    for pattern, spell in (("*config.json", _as_in_json), ("report.html", html.escape)):
        for path in (draft / "runs").rglob(pattern):
            path.write_bytes(
                path.read_bytes().replace(spell(draft.name).encode(), spell(folder.name).encode())
            )
    return list(RUNS)


def _as_in_json(text: str) -> str:
    return json.dumps(text)[1:-1]
