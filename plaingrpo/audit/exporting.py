"""Writes the golden cases and the golden runs. Both come from the training code, in float64, on one model."""

import contextlib
import io
import json
import random
import shutil
from itertools import permutations
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from plaingrpo import AnyPath, Tensors, UserError, Values, grpo
from plaingrpo.audit import cases
from plaingrpo.collate import Portion
from plaingrpo.config import Config
from plaingrpo.core import mode
from plaingrpo.model import Transformer, read_config, save, stored_name
from plaingrpo.models.hub import open_source
from plaingrpo.models.lora import adapter_tensors, write_adapter_files
from plaingrpo.models.opening import make_trainable, open_model
from plaingrpo.models.tiny import character_model
from plaingrpo.models.weights import load_model
from plaingrpo.policy import Policy
from plaingrpo.run_folder import disk
from plaingrpo.tasks.opening import open_tasks

_README = """\
# GRPO golden cases

Each case is one AdamW update of `model/`, a tiny Llama, in float64. `reference/` is the KL reference.
`cases.json` has the format version and each case's flags, under TRL's names. `NAME.safetensors` holds:

| Arrays | |
|---|---|
| `prompt_ids`, `prompt_mask` (padded on the left), `completion_ids`, `completion_mask` | inputs |
| `rewards` (NaN is unscored), `group`, `old_logps` (absent on policy) | inputs |
| `logps`, `ref_logps` (if beta is not 0), `advantages`, `loss`, `logps_grad` | results |
| `grad.PARAMETER` (before clipping), `updated.PARAMETER` | results |

The model declares no pad id, so every embedding gets its true gradient. transformers computes its
norms and rotations in float32, so compare what comes from its model at `tolerance=1e-5`.

`golden.py` needs only numpy and safetensors. In your own tests:

```python
import pytest
from golden import assert_matches, load_cases


@pytest.mark.parametrize("case", load_cases("path/to/this/folder"), ids=lambda case: case.name)
def test_advantages(case):
    mine = my_advantages(case["rewards"], case["group"], case.flags["scale_rewards"])
    assert_matches(case, "advantages", mine)
```

## Whole runs

Each folder in `runs/` is an ordinary run of 20 updates in float64, with a checkpoint after each. `start/` is
its starting model, and `config.json` has its options. Train on its `rollouts.jsonl`, write a `metrics.jsonl`,
and compare: `plaingrpo diff runs/NAME YOURS`. Take `hard` last: it has a temperature, a KL term, two
micro-batches, unscored completions (a reward of null), and the stop token inside its prompts.
"""


def export(folder: AnyPath) -> list[str]:
    """Write the golden cases and runs into a new or empty folder. Returns the cases' names."""
    folder = Path(folder).absolute()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} exists and is not an empty folder: name a new one")
    # The runs record their own paths, so they are written in place, and taken away if that fails.
    with disk.writing(folder), contextlib.redirect_stdout(io.StringIO()), contextlib.ExitStack() as undo:
        undo.callback(shutil.rmtree, folder, ignore_errors=True)
        for name, options in RUNS.items():
            _write_run(folder / "runs" / name, options, is_hard=name == "hard")
        _write_cases(folder)  # last, so that after kill -9 `load_cases` does not open half of it
        (folder / "README.md").write_text(_README, "utf-8")
        shutil.copyfile(cases.__file__, folder / "golden.py")
        undo.pop_all()
    return list(_CASES)


# ---------------------------------------------------------------------------- the model

_DIGITS = "01234"
_MODEL = {  # it leaves nothing to a default, since small trainers know none
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 8,  # the digits, <eos>, <unk> and =
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 4,
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "attention_bias": False,
    "attention_dropout": 0.0,
    "mlp_bias": False,
    "eos_token_id": 0,
    "bos_token_id": None,
    "pad_token_id": None,
}
_TEMPLATE = (
    b"{% for m in messages %}{{ m.content }}{{ eos_token if m.role == 'assistant' else '=' }}{% endfor %}"
)
_GRID = 128  # every starting weight is a multiple of 1 / 128, which even bfloat16 holds exactly
_SPREAD = 0.4


def _noise(seed: str, shape: torch.Size) -> Tensor:
    """Python's `random` is the same everywhere, whereas `torch.randn` differs from one CPU to another."""
    generator = random.Random(seed)
    uniform = torch.tensor([generator.uniform(-1, 1) for _ in range(shape.numel())], dtype=torch.float64)
    return (_SPREAD * _GRID * uniform).round().view(shape) / _GRID


def _write_model(folder: Path, drift: float = 0.0) -> None:
    files = {"config.json": json.dumps(_MODEL).encode(), "chat_template.jinja": _TEMPLATE}
    model = Transformer(read_config(_MODEL)).double()
    model.files = character_model(_DIGITS).files | files
    for name, p in model.named_parameters():
        centre = 1 if p.dim() == 1 else 0  # a norm's weights lie around 1
        p.data = centre + _noise(name, p.shape) + drift * _noise(f"drift {name}", p.shape)
    save(model, folder)


# ---------------------------------------------------------------------------- the cases

# Each has a prompt, its completions and their rewards. Among them are a stop token inside a prompt, unequal
# lengths, a lone stop token, truncated completions, an unscored one and a tied group.
_GROUPS = """\
{"prompt_ids": [3, 5, 0, 2], "completion_ids": [[4, 1, 0], [0], [6, 6, 3, 7, 2], [7, 4, 5, 0]], \
"rewards": [1.0, 0.0, 0.5, 0.25]}
{"prompt_ids": [7, 2], "completion_ids": [[3, 0], [7, 5, 1, 4, 0], [2, 3, 0], [5, 5, 4, 6, 7]], \
"rewards": [0.0, 2.0, null, -1.0]}
{"prompt_ids": [4, 6, 2], "completion_ids": [[5, 0], [4, 1, 7, 0], [6, 0], [3, 2, 0]], \
"rewards": [0.7, 0.7, 0.7, 0.7]}
"""
_OF_ALL: Values = {
    "dtype": "float64",
    "device": "cpu",
    "num_generations": 4,
    "max_completion_length": 5,
}
_OF_CASES: Values = {"per_device_train_batch_size": 12, "learning_rate": 0.01, "max_grad_norm": 0}
_REFERENCE_DRIFT = 0.25  # how far the reference's weights are from the model's, as a share of their spread
_CASES: dict[str, Values] = {
    "on_policy": {},
    "dapo": {"epsilon_high": 0.28},
    "grpo": {"loss_type": "grpo"},
    "dr_grpo": {"loss_type": "dr_grpo", "scale_rewards": "none"},
    "bnpo": {"loss_type": "bnpo", "scale_rewards": "batch"},
    "cispo": {"loss_type": "cispo", "epsilon_high": 1.3},
    "gspo": {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.05},
    "delta": {"delta": 1.4},
    "kl": {"beta": 0.1},
    "kl_plain": {"beta": 0.1, "use_bias_correction_kl": False},
    "truncated": {"mask_truncated_completions": True},
    "temperature": {"temperature": 0.7, "beta": 0.1},
    "optimizer": {"weight_decay": 0.1, "max_grad_norm": 0.1, "adam_epsilon": 1e-3},
}
_RECORDED = (
    "loss_type scale_rewards importance_sampling_level epsilon epsilon_high delta beta "
    "use_bias_correction_kl mask_truncated_completions temperature adam_beta1 adam_beta2 adam_epsilon "
    "weight_decay num_generations per_device_train_batch_size max_completion_length "
    "learning_rate max_grad_norm"
).split()
_OLD_GAP = 1.5  # times the noise: far enough for the clip to bind on both sides


def _write_cases(folder: Path) -> None:
    _write_model(folder / "model")
    _write_model(folder / "reference", _REFERENCE_DRIFT)
    (folder / "rollouts.jsonl").write_text(_GROUPS, "utf-8")
    index = {}
    for name, flags in _CASES.items():
        cfg = Config(**_OF_ALL | _OF_CASES | flags)
        index[name] = {key: getattr(cfg, key) for key in _RECORDED}
        arrays = one_update(folder, index[name])
        if name != "on_policy":
            old = arrays["logps"] + _OLD_GAP * _noise("old", arrays["logps"].shape)
            arrays = one_update(folder, index[name], old.clamp(max=-0.01))
        save_file(arrays, folder / f"{name}.safetensors")
    content = {"format_version": cases.FORMAT_VERSION, "cases": index}
    (folder / "cases.json").write_text(json.dumps(content, indent=1) + "\n", "utf-8")


def one_update(folder: Path, flags: Values, old_logps: Tensor | None = None) -> Tensors:
    """The arrays of a case, from the models and the rollouts in its folder."""
    cfg = Config(**_OF_ALL | flags, model=str(folder / "model"), replay=str(folder / "rollouts.jsonl"))
    model, chat = open_model(cfg)
    task, _ = open_tasks(cfg, chat)
    policy = Policy.of(model, cfg)
    if policy.reference:
        policy.reference = load_model(open_source(str(folder / "reference")), torch.float64, model.device)
    batch = policy.weigh(policy.roll_out(task, task.rows, seed=""))
    batch = policy.add_frozen_log_probs(batch, Portion())
    logps, _ = policy.frozen_log_probs(model, batch)
    [stop] = chat.stop_ids
    arrays = {
        "prompt_ids": _padded(batch.prompt_ids, stop, "left"),
        "prompt_mask": _padded([[1] * len(ids) for ids in batch.prompt_ids], 0, "left"),
        "completion_ids": _padded(batch.completion_ids, stop, "right"),
        "completion_mask": batch.loss_mask.long(),
        "rewards": batch.rewards,
        "group": torch.tensor(batch.uids),
        "advantages": batch.advantages,
        "logps": logps.nan_to_num(0),
    }
    if cfg.beta:
        arrays["ref_logps"] = batch.ref_logps.nan_to_num(0)
    if old_logps is not None:
        batch.old_logps = old_logps
        arrays["old_logps"] = old_logps

    with mode(model, "train"):
        loss = policy.batch_loss(logps.requires_grad_(), batch).total
        [arrays["logps_grad"]] = torch.autograd.grad(loss, logps)
        arrays["loss"] = torch.tensor(policy.backward(batch, Portion())["loss"], dtype=torch.float64)
    parameters = {stored_name(model, name): p for name, p in model.named_parameters()}
    arrays |= {f"grad.{name}": p.grad.clone() for name, p in parameters.items() if p.grad is not None}
    policy.clip_gradient()
    policy.update(cfg.learning_rate)
    return arrays | {f"updated.{name}": p.detach() for name, p in parameters.items()}


def _padded(sequences: list[list[int]], value: int, side: str) -> Tensor:
    tensors = [torch.tensor(sequence) for sequence in sequences]
    return pad_sequence(tensors, batch_first=True, padding_value=value, padding_side=side)


# ---------------------------------------------------------------------------- the runs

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


def recall_or_none(prompts, completions, **_):
    """The same, but an answer that begins with 0 is unscored."""
    rewards = recall([prompt.replace("<eos>", "") for prompt in prompts], completions)
    return [None if answer.startswith("0") else reward for answer, reward in zip(completions, rewards)]


def remind(row, conversation):
    """Ends the episode if the answer holds every digit of the prompt, and else names those it lacks."""
    missing = set(row["prompt"]) - {"="} - set(conversation[-1]["content"])
    return "".join(sorted(missing)) or None
'''
_OF_RUNS: Values = {
    "kernels": "plain",
    "max_steps": 20,
    "per_device_train_batch_size": 16,
    "learning_rate": 0.005,
    "logging_steps": 1,
    "save_steps": 1,  # so that the weights after every update are there to compare with
    "disable_tqdm": True,
}
RUNS: dict[str, Values] = {
    "defaults": {},
    "paper": {"like": "paper", "num_iterations": 2, "warmup_steps": 3, "weight_decay": 0.1},
    "episodes": {"max_turns": 3, "lora_r": 4, "lora_target_modules": ["q_proj", "v_proj", "up_proj"]},
    "hard": {
        "temperature": 0.7,
        "beta": 0.04,
        "per_device_train_batch_size": 8,
        "gradient_accumulation_steps": 2,
    },
}


def _write_run(folder: Path, options: Values, is_hard: bool) -> None:
    """A hard run has a stop token inside some prompts, and unscored completions."""
    start = folder / "start"
    rows = folder / "train.jsonl"
    task = folder / "golden_task.py"
    _write_model(start)
    with rows.open("w", encoding="utf-8") as file:
        for digits in (*permutations(_DIGITS, 2), *permutations(_DIGITS, 3)):  # so that a batch needs padding
            prompt = "".join(digits) + "="
            if is_hard:
                prompt = prompt.replace("2", "2<eos>")
            file.write(json.dumps({"prompt": prompt}) + "\n")
    task.write_text(_TASK, "utf-8")
    cfg = Config(
        **_OF_ALL | _OF_RUNS | options,
        model=str(start),
        train_file=str(rows),
        reward=[f"{task}:recall_or_none" if is_hard else f"{task}:recall"],
        env=f"{task}:remind" if "max_turns" in options else None,
        output_dir=str(folder),
    )
    if cfg.lora_r:  # the run draws its adapter from its seed, and another trainer would draw another
        model, chat = open_model(cfg)
        make_trainable(model, cfg)
        write_adapter_files(model, chat.source, (str(start), None), start / "adapter")
        save_file(adapter_tensors(model), start / "adapter" / "adapter_model.safetensors")
    list(grpo.train(cfg))
