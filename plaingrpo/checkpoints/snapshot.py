"""What goes into a checkpoint, and how it comes back.

The weights and the optimizer's state are large, and only an update moves them, so a snapshot points at them.
The rest is copied, since the next step may change it and then fail.
"""

from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from plaingrpo import Json, Tensors, UserError
from plaingrpo.checkpoints.checkpoint import Checkpoint
from plaingrpo.checkpoints.optimizer_state import pack_optimizer, parameter_names, restore_optimizer
from plaingrpo.checkpoints.own_state import pack_state
from plaingrpo.collate import MAX_ROWS, Batch
from plaingrpo.config import Config
from plaingrpo.ranks.ranks import Ranks
from plaingrpo.tasks.task import Task

_IMAGES = ("pixel_values", "image_grid_thw")  # of a batch. They are not stored, since the data has them.


class Training:
    """The tensors that a run changes: the model's, the reference's and the optimizer's."""

    def __init__(
        self,
        cfg: Config,
        task: Task,
        ranks: Ranks,
        model: nn.Module,
        reference: nn.Module | None,
        optimizer: Optimizer | None,
    ) -> None:
        self.ranks = ranks
        self._modules = {"model": model, "reference": reference} if reference else {"model": model}
        self.optimizer = optimizer
        self.names = parameter_names(optimizer, model) if optimizer else {}

        # We save only the weights that the model's own files cannot give back.
        has_files = task.chat.source.folder is not None
        self.weights: Tensors = {}
        for name, p in model.named_parameters():
            if p.requires_grad or not has_files:
                self.weights[f"model.{name}"] = p
        in_model = set(model.parameters())
        if reference and (cfg.sync_ref_model or cfg.sft_file or not has_files):
            for name, p in reference.named_parameters():
                if p not in in_model:
                    self.weights[f"reference.{name}"] = p
        self.weights |= {name: p for p, name in self.names.items() if p not in in_model}

    def buffers(self) -> Tensors:
        """As in a state_dict, those registered with persistent=False are left out."""
        found: Tensors = {}
        for label, module in self._modules.items():
            buffers = dict(module.named_buffers())
            persistent = module.state_dict() if buffers else {}
            found |= {f"buffer.{label}.{name}": x for name, x in buffers.items() if name in persistent}
        return found

    def restore(self, saved: Checkpoint) -> None:
        ranks = self.ranks
        known = dict(self._modules["model"].named_parameters())
        for name in saved.names_under("model."):
            if name not in known:
                raise _misfit(saved, f"it holds {name}, which this model lacks")
        for name, target in (self.weights | self.buffers()).items():
            if name in saved.files:
                tensor = saved.tensor(name)
                if tensor.shape != target.shape:
                    raise _misfit(saved, f"its {name} is {list(tensor.shape)}, and not {list(target.shape)}")
                target.detach().copy_(ranks.shard_like(tensor, target))
            elif not name.startswith(("reference.", "buffer.")):  # format 1 may leave these out
                raise _misfit(saved, f"it lacks {name}")
        if self.optimizer and saved.content["optimizer"] and ranks.trains:
            restore_optimizer(self.optimizer, self.names, saved, ranks)


def _misfit(saved: Checkpoint, how: str) -> UserError:
    return UserError(f"{saved.path} does not fit this program: {how}. Resume with the one that trained it.")


class Snapshot:
    """A run between two steps. It can be saved until the weights next move."""

    def __init__(
        self,
        training: Training,
        progress: Json,
        state: dict[Any, Any] | None = None,
        batch: Batch | None = None,
    ) -> None:
        """`progress` is what the journal remembers, as JSON. It has `step` and `warm_up_losses`."""
        self.step = progress["step"]
        losses = progress["warm_up_losses"]
        self.name = f"checkpoint-{self.step}" if losses is None else f"checkpoint-warm-up-{len(losses)}"
        self._training = training
        self._batch_tensors: Tensors = {}
        own = training.buffers()
        self._content = {
            "progress": progress,
            "batch": _pack_batch(batch, self._batch_tensors) if batch else None,
            "journal_state": None if state is None else pack_state(state, own),
        }
        self.own_tensors = {name: x.detach().clone() for name, x in own.items()}

    def contents(self) -> tuple[Json, Tensors]:
        """The JSON, and the tensors other than `own_tensors`."""
        training = self._training
        tensors = self._batch_tensors | training.weights
        optimizer = training.optimizer and pack_optimizer(training.optimizer, training.names, tensors)
        return self._content | {"optimizer": optimizer}, tensors


# ---------------------------------------------------------------------------- a batch that is still in use


def _pack_batch(batch: Batch, tensors: Tensors) -> Json:
    lists = {}
    for name, column in vars(batch).items():
        if name == "extra":
            tensors |= {f"batch.extra.{key}": x.detach().clone() for key, x in column.items()}
        elif isinstance(column, Tensor):
            tensors[f"batch.{name}"] = column.detach().clone()
        elif name not in _IMAGES:
            lists[name] = column
    return lists


def restore_batch(saved: Checkpoint, task: Task) -> Batch | None:
    if not saved.content["batch"]:
        return None
    columns = dict(saved.content["batch"])
    for name in saved.names_under("batch."):
        tensor = saved.tensor(f"batch.{name}")
        if name.startswith("extra."):
            columns.setdefault("extra", {})[name.removeprefix("extra.")] = tensor
        else:
            columns[name] = tensor
    first = columns["uids"][0]
    groups = [first if str(uid).startswith("pad") else uid for uid in columns["uids"]]  # as in `pad_batch`
    rows = [int(group) % MAX_ROWS for group in groups]
    for name in _IMAGES:
        columns[name] = [task.data.pixels(row)[name] for row in rows]
    return Batch(**columns)
