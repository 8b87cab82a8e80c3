"""What --resume needs: the state of the loop, saved as JSON and safetensors with checksums."""

import hashlib
import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor

from plaingrpo import UserError
from plaingrpo._data import Data
from plaingrpo._folder import atomically, checkpoints
from plaingrpo._metrics import SAMPLER_GAP
from plaingrpo._options import FORMAT_VERSION, declared
from plaingrpo._pretrained import file_digest
from plaingrpo.collate import Batch

_RAGGED = ("pixel_values", "image_grid_thw")  # not stored: the data has them
_FREE_ON_RESUME = (
    "max_steps num_train_epochs logging_steps eval_steps save_steps save_total_limit disable_tqdm output_dir "
    "resume device activation_checkpointing sampler_batch_size sampler_ranks ddp_timeout compute_metrics "
    "per_device_eval_batch_size batch_eval_metrics "
    # These are compared by what they lead to, so files may move, and the batch may be split another way.
    "model train_file eval_file replay reward env "
    "per_device_train_batch_size gradient_accumulation_steps steps_per_generation"
).split()


@dataclass
class State:
    """What the loop remembers, beside weights and optimizer. Samples and data order follow from `step`."""

    step: int = 0  # updates done
    num_tokens: int = 0
    unlogged: dict[str, list[float]] = field(default_factory=dict)  # metrics since the last record
    latest: dict[str, float] = field(default_factory=dict)  # metrics that are not averaged
    streaks: dict[str, float] = field(default_factory=dict)  # of groups that teach nothing
    log_sizes: dict[str, int] = field(default_factory=dict)
    batch: Batch = field(init=False)  # the generation batch in use

    def note(self, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            self.unlogged.setdefault(name, []).extend([] if math.isnan(value) else [value])

    def take_record(self) -> dict[str, Any]:
        """As in TRL, the mean of each metric since the last record. The sampler gap is their largest."""
        unlogged, self.unlogged = self.unlogged, {}
        record = {
            name: math.fsum(values) / len(values) if values else None for name, values in unlogged.items()
        }
        record[SAMPLER_GAP] = max(unlogged[SAMPLER_GAP], default=None)
        return record | self.latest | {"num_tokens": self.num_tokens}


def _digest(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()


def save(folder: Path, state: State, tensors: dict[str, Tensor], with_batch: bool) -> None:
    content: dict[str, Any] = {name: value for name, value in vars(state).items() if name != "batch"}
    if with_batch:
        columns = {name: column for name, column in vars(state.batch).items() if name not in _RAGGED}
        tensors = tensors | {f"batch.{name}": x for name, x in columns.items() if isinstance(x, Tensor)}
        content["batch"] = {name: x for name, x in columns.items() if not isinstance(x, Tensor)}
    with atomically(folder / f"checkpoint-{state.step}") as draft:
        draft.mkdir()
        save_file(
            {name: x.detach().cpu().contiguous() for name, x in tensors.items()},
            draft / "tensors.safetensors",
        )
        sums = {"state": _digest(content), "tensors": file_digest(draft / "tensors.safetensors")}
        (draft / "state.json").write_text(
            json.dumps({"format_version": FORMAT_VERSION, "sha256": sums, "state": content})
        )


def load(path: Path, state: State, data: Data) -> dict[str, Tensor]:
    """Fill in `state`. Returns the tensors that were saved with it."""
    file = "state.json"
    try:
        saved = json.loads((path / file).read_bytes())
        if saved["format_version"] != FORMAT_VERSION:
            raise UserError(
                f"{path} has format version {saved['format_version']}: it needs a newer plaingrpo"
            )
        if saved["sha256"]["state"] != _digest(saved["state"]):
            raise OSError("its checksum is wrong")
        file = "tensors.safetensors"
        if saved["sha256"]["tensors"] != file_digest(path / file):
            raise OSError("its checksum is wrong")
    except UserError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        earlier = checkpoints(path.parent)[:-1]
        raise UserError(
            f"the checkpoint {path} is damaged ({file}: {error}). Move it out of the run folder, and "
            f"--resume will continue from {earlier[-1].name if earlier else 'the start'}."
        ) from error
    tensors = load_file(path / file)
    if columns := saved["state"].pop("batch", None):
        for name in [name for name in tensors if name.startswith("batch.")]:
            columns[name.removeprefix("batch.")] = tensors.pop(name).clone()
        uids = [columns["uids"][0] if uid.startswith("pad") else uid for uid in columns["uids"]]
        images = zip(*(data.pixels(int(uid)) for uid in uids), strict=True)
        state.batch = Batch(**columns | dict(zip(_RAGGED, map(list, images), strict=True)))
    vars(state).update(saved["state"])
    return tensors


def refuse_changes(then: dict[str, Any], now: dict[str, Any]) -> None:
    """Compare two config.json contents: a resumed run must compute what the unbroken one would."""

    def numerics(config: dict[str, Any]) -> dict[str, Any]:
        values = {
            f"--{name}": config.get(name, x.default)
            for name, x in declared().items()
            if name not in _FREE_ON_RESUME
        }
        size = config["per_device_train_batch_size"]
        update = (
            "completions in an update (per_device_train_batch_size × gradient_accumulation_steps × ranks)"
        )
        values[update] = size * config["gradient_accumulation_steps"] * config["ranks"]
        return values | ({"--per_device_train_batch_size": size} if config["loss_type"] == "bnpo" else {})

    old, new = numerics(then), numerics(now)
    changes = [
        f"{name} was {old.get(name)!r} and is now {new[name]!r}" for name in new if old.get(name) != new[name]
    ]
    origin = now["train_file"] or now["task"]
    words = {
        "model": "the model's files have changed",
        "rewards": "the reward functions are others (--reward)",
        "env": "the environment is another (--env)",
        "train_data": f"the training data has changed ({now['replay'] or origin})",
        "eval_data": f"the evaluation data has changed ({now['eval_file'] or origin})",
    }
    changes = changes or [
        text for name, text in words.items() if then["inputs"].get(name) != now["inputs"][name]
    ]
    if changes:
        raise UserError(f"cannot resume: {'; '.join(changes)}. Undo that, or start a new run from final/.")
