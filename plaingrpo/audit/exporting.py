"""Writes the golden cases. Their values come from one real update of the training code, in float64."""

import contextlib
import io
import json
import os
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from plaingrpo import UserError
from plaingrpo.audit import cases
from plaingrpo.audit.noise import noise
from plaingrpo.audit.runs import write_runs
from plaingrpo.chat.source import Source
from plaingrpo.collate import Batch, Portion
from plaingrpo.config import Config
from plaingrpo.core import mode
from plaingrpo.model import stored_name
from plaingrpo.models.opening import open_model
from plaingrpo.models.weights import load_model, save_model
from plaingrpo.policy import Policy
from plaingrpo.run_folder.disk import atomically
from plaingrpo.tasks.opening import open_tasks

_STOP = 2  # it also pads the arrays, and occurs inside a prompt
_MODEL = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 12,
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "tie_word_embeddings": True,
    "initializer_range": 0.02,
    "bos_token_id": 1,
    "eos_token_id": _STOP,
    "pad_token_id": None,
}
# Each has a prompt, its completions and their rewards. Among them are unequal lengths, a lone stop token,
# truncated completions, an unscored one and a tied group.
_GROUPS = [
    ([1, 5, 2, 7], [[4, 9, 2], [2], [6, 6, 3, 8, 10], [11, 4, 5, 2]], [1.0, 0.0, 0.5, 0.25]),
    ([1, 8], [[3, 2], [7, 5, 9, 4, 2], [10, 3, 2], [9, 9, 4, 6, 7]], [0.0, 2.0, None, -1.0]),
    ([1, 6, 10], [[5, 2], [4, 11, 7, 2], [8, 2], [3, 10, 2]], [0.7, 0.7, 0.7, 0.7]),
]
_COMMON: dict[str, Any] = {
    "num_generations": 4,
    "per_device_train_batch_size": 12,
    "max_completion_length": 5,
    "learning_rate": 0.01,
    "max_grad_norm": 0,
}
_REFERENCE_DRIFT = 0.1  # how far the reference's weights are from the model's
_CASES: dict[str, dict[str, Any]] = {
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
    "use_bias_correction_kl mask_truncated_completions temperature "
    "adam_beta1 adam_beta2 adam_epsilon weight_decay"
).split()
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
and compare: `plaingrpo diff runs/NAME YOURS`.
"""


def export(folder: str | os.PathLike[str]) -> list[str]:
    """Write the golden cases and runs into a new or empty folder. Returns the cases' names."""
    folder = Path(folder).absolute()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} exists and is not an empty folder: name a new one")
    with atomically(folder) as draft:
        _write_models(draft)
        _write_groups(draft / "rollouts.jsonl")
        paths: dict[str, Any] = {"model": draft / "model", "replay": draft / "rollouts.jsonl"}
        index = {}
        for name, flags in _CASES.items():
            cfg = Config(**_COMMON | flags | paths, dtype="float64", device="cpu", max_steps=1)
            arrays = _case(cfg, is_on_policy=name == "on_policy")
            save_file({key: x.contiguous() for key, x in arrays.items()}, draft / f"{name}.safetensors")
            index[name] = {key: getattr(cfg, key) for key in (*_RECORDED, *_COMMON)}
        content = {"format_version": cases.FORMAT_VERSION, "cases": index}
        (draft / "cases.json").write_text(json.dumps(content, indent=1) + "\n")
        (draft / "README.md").write_text(_README)
        shutil.copyfile(cases.__file__, draft / "golden.py")
        write_runs(draft, folder)
    return list(index)


def _write_models(folder: Path) -> None:
    source = Source("the golden model", {"config.json": json.dumps(_MODEL).encode()})
    model = load_model(source, torch.float64, torch.device("cpu"))
    for name, drift in (("model", 0.0), ("reference", _REFERENCE_DRIFT)):
        _set_weights(model, drift)
        save_model(model, dict(model.named_parameters()), source, folder / name)


def _set_weights(model: nn.Module, drift: float) -> None:
    for name, p in model.named_parameters():
        is_norm = p.dim() == 1
        start = (1 if is_norm else 0) + 0.6 * noise(name, p.shape)
        p.detach().copy_(start + drift * noise(f"drift {name}", p.shape))


def _write_groups(path: Path) -> None:
    lines = []
    for prompt, completions, rewards in _GROUPS:
        lines.append(json.dumps({"prompt_ids": prompt, "completion_ids": completions, "rewards": rewards}))
    path.write_text("\n".join(lines) + "\n")


def _case(cfg: Config, is_on_policy: bool) -> dict[str, Tensor]:
    """The arrays of one update."""
    model, chat = open_model(cfg)
    with contextlib.redirect_stdout(io.StringIO()):
        task, _ = open_tasks(cfg, chat)
    policy = Policy.of(model, cfg)
    if policy.reference:
        _set_weights(policy.reference, _REFERENCE_DRIFT)
    batch = policy.weigh(policy.roll_out(task, task.rows, seed=""))
    batch = policy.add_frozen_log_probs(batch, Portion())
    logps, _ = policy.frozen_log_probs(model, batch)
    if not is_on_policy:
        batch.old_logps = (logps + 0.6 * noise("old", logps.shape)).clamp(max=-0.01)

    arrays = _update(policy, batch[torch.arange(len(batch))])  # on a copy, since backward stores π_old
    with torch.enable_grad():
        loss = policy.batch_loss(logps.requires_grad_(), batch).total
        [arrays["logps_grad"]] = torch.autograd.grad(loss, logps)
    for name, x in (
        ("logps", logps.detach()),
        ("old_logps", batch.old_logps),
        ("ref_logps", batch.ref_logps),
    ):
        if not x.isnan().all():  # a batch holds NaN for what this case does not use
            arrays[name] = x.nan_to_num(0)
    return arrays | {
        "prompt_ids": _padded(batch.prompt_ids, _STOP, "left"),
        "prompt_mask": _padded([[1] * len(ids) for ids in batch.prompt_ids], 0, "left"),
        "completion_ids": _padded(batch.completion_ids, _STOP, "right"),
        "completion_mask": batch.loss_mask.long(),
        "rewards": batch.rewards,
        "group": torch.tensor(batch.uids),
        "advantages": batch.advantages,
    }


def _update(policy: Policy, batch: Batch) -> dict[str, Tensor]:
    """The loss, each parameter's gradient before clipping, and its value after the update."""
    model = policy.model
    with mode(model, "train"):
        arrays = {"loss": torch.tensor(policy.backward(batch, Portion())["loss"], dtype=torch.float64)}
    parameters = {stored_name(model, name): p for name, p in model.named_parameters()}
    for name, p in parameters.items():
        if p.grad is not None:
            arrays[f"grad.{name}"] = p.grad.clone()
    policy.clip_gradient()
    policy.update(policy.cfg.learning_rate)
    for name, p in parameters.items():
        arrays[f"updated.{name}"] = p.detach()
    return arrays


def _padded(sequences: list[list[int]], value: int, side: str) -> Tensor:
    tensors = [torch.tensor(sequence) for sequence in sequences]
    return nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=value, padding_side=side)
