"""From lists of tokens to tensors: padding, packing, shared prompts and micro-batches.

Lengths are always explicit. No mask is derived from token values, so the pad id may be any token.
Boundaries live in `position_ids`, which is all that the model reads them from.

The first half batches any examples: prompts for the sampler, and supervised data for a warm-up. The
second half, from `Batch` on, is what a GRPO update uses.

Shapes: N rows (a row is one completion), T tokens in the longest completion.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import groupby
from typing import Any, Literal

import torch
from torch import Tensor

_IGNORE = -100  # the label of a token that is not trained on
_LOSS_MASKS = ("completion_mask", "assistant_masks")
_PER_TOKEN = ("input_ids", "labels", "position_ids", "attention_mask", *_LOSS_MASKS)
_IMAGES = ("pixel_values", "image_grid_thw")  # ragged: these stay lists, with one tensor for each example

_Example = Mapping[str, Any]


# ---------------------------------------------------------------------------- examples


def collate(
    examples: Sequence[_Example],
    pad_token_id: int = 0,
    padding_free: bool = False,
    pad_to_multiple_of: int | None = None,
) -> dict[str, Any]:
    """`input_ids`, `labels`, `position_ids` and `attention_mask`, padded on the right or joined in one row.

    Labels are not shifted. They are -100 on padding and wherever `completion_mask` or `assistant_masks` is
    0. With `padding_free`, examples that bring their own positions get no `attention_mask`: other libraries
    take an all-ones mask to mean one long sequence.

    >>> collate([{"input_ids": [1, 2, 3]}, {"input_ids": [4, 5]}], padding_free=True)["position_ids"]
    tensor([[0, 1, 2, 0, 1]])
    """
    if not examples:
        raise ValueError("there are no examples to collate")
    if pad_to_multiple_of is not None and pad_to_multiple_of < 1:
        raise ValueError(f"pad_to_multiple_of must be at least 1, not {pad_to_multiple_of}")
    rows = [_complete(example, n) for n, example in enumerate(examples)]
    if padding_free:
        rows = [_join(rows)]
    width = max(len(row["input_ids"]) for row in rows)
    width += -width % (pad_to_multiple_of or 1)
    for row in rows:
        gap = width - len(row["input_ids"])
        row["attention_mask"] = [1] * (width - gap) + [0] * gap
        row["input_ids"] += [pad_token_id] * gap
        row["labels"] += [_IGNORE] * gap
        row["position_ids"] += range(gap) if padding_free else [0] * gap  # in a pack, one more sequence
    batch: dict[str, Any] = {key: torch.tensor([row[key] for row in rows]).long() for key in rows[0]}
    if padding_free and any("position_ids" in example or "seq_lengths" in example for example in examples):
        del batch["attention_mask"]
    for key in _IMAGES:
        if any(key in example for example in examples):
            batch[key] = [example.get(key, torch.empty(0)) for example in examples]
    return batch


def _complete(example: _Example, n: int) -> dict[str, list[int]]:
    """Check an example, and give it labels and positions."""
    if unknown := sorted(set(example) - {*_PER_TOKEN, *_IMAGES, "seq_lengths"}):
        raise ValueError(f"example {n} has {unknown}, which cannot be collated")
    if "input_ids" not in example:
        raise ValueError(f"example {n} has no input_ids")
    ids = list(example["input_ids"])
    positions = [p for length in example.get("seq_lengths", [len(ids)]) for p in range(length)]
    for key, values in [("seq_lengths", positions), *((k, example[k]) for k in _PER_TOKEN if k in example)]:
        if len(values) != len(ids):
            raise ValueError(f"example {n} has {len(ids)} input_ids, but its {key} covers {len(values)}")
    if not all(example.get("attention_mask", ())):
        raise ValueError(f"example {n} is padded already: its attention_mask holds a 0")
    labels = list(example.get("labels", ids))
    for key in _LOSS_MASKS:
        if key in example:
            labels = [label if keep else _IGNORE for label, keep in zip(labels, example[key], strict=True)]
    return {"input_ids": ids, "labels": labels, "position_ids": list(example.get("position_ids", positions))}


def _join(rows: Sequence[dict[str, list[int]]]) -> dict[str, list[int]]:
    return {key: [value for row in rows for value in row[key]] for key in rows[0]}


def pack(examples: Sequence[_Example], capacity: int) -> list[dict[str, list[int]]]:
    """Join text examples into few examples of at most `capacity` tokens, ready for `collate`.

    First-fit decreasing: longest first, each goes into the first pack that has room.
    """
    rows = [_complete(example, n) for n, example in enumerate(examples)]
    for n, (example, row) in enumerate(zip(examples, rows, strict=True)):
        if len(row["input_ids"]) > capacity:
            raise ValueError(f"example {n} has {len(row['input_ids'])} tokens, and a pack holds {capacity}")
        if any(key in example for key in _IMAGES):
            raise ValueError(f"example {n} has images: use collate(padding_free=True) to join those")
    rows.sort(key=lambda row: -len(row["input_ids"]))
    packs: list[list[dict[str, list[int]]]] = [[] for _ in rows]
    room = torch.full((len(rows),), capacity)
    used = 0
    for row in rows:
        first = int((room[: used + 1] >= len(row["input_ids"])).byte().argmax())
        packs[first].append(row)
        room[first] -= len(row["input_ids"])
        used = max(used, first + 1)
    return [_join(members) for members in packs[:used]]


def next_token_targets(batch: Mapping[str, Any]) -> Tensor:
    """What each token of a collated batch predicts: the next label, or -100 at the end of its sequence."""
    labels, positions = batch["labels"], batch["position_ids"]
    targets = torch.full_like(labels, _IGNORE)
    targets[:, :-1] = labels[:, 1:].where(positions[:, 1:] > positions[:, :-1], _IGNORE)
    return targets


# ---------------------------------------------------------------------------- rollouts


@dataclass(kw_only=True)
class Batch:
    """Everything between sampling and learning, on the CPU, with one entry for each row.

    A row is one completion. In a multi-turn episode it is one turn, and a trajectory has several rows.
    """

    prompt_ids: list[list[int]]
    completion_ids: list[list[int]]
    pixel_values: list[Tensor]  # [tiles, 3, height, width], empty without images; never padded
    image_grid_thw: list[Tensor]  # [images, 3]
    loss_mask: Tensor  # [N, T] bool: the tokens that are trained on
    sampler_logps: Tensor  # [N, T]; these three are NaN where they are not known
    old_logps: Tensor  # [N, T] under the weights that sampled the row
    ref_logps: Tensor  # [N, T] under the KL reference
    is_last_step: Tensor  # [N] bool: the row ends its trajectory
    rewards: Tensor  # [N]; NaN if unscored, and before the last step
    advantages: Tensor  # [N]
    weights: Tensor  # [N] the weight of each of the row's tokens in the loss
    uids: list[str]  # metadata: rows with one uid are a group
    trajectory_ids: list[str]  # metadata

    def __len__(self) -> int:
        return len(self.prompt_ids)

    def __getitem__(self, rows: Tensor) -> "Batch":
        """The rows with these indices."""
        index = rows.tolist()
        columns: dict[str, Any] = {
            name: column[rows] if isinstance(column, Tensor) else [column[i] for i in index]
            for name, column in vars(self).items()
        }
        return Batch(**columns)

    def old_logps_or(self, logps: Tensor) -> Tensor:
        """Old log-probs are stored before the weights move. Until then, they are the current ones."""
        return logps.where(self.old_logps.isnan(), self.old_logps)

    def groups(self) -> list[Tensor]:
        """The indices of each group's rows, which stand next to each other."""
        return [torch.tensor(list(rows)) for _, rows in groupby(range(len(self.uids)), self.uids.__getitem__)]


def pad_batch(batch: Batch, pad_size: int, mode: Literal["train_batch", "mini_batch"]) -> Batch:
    """A new batch with `pad_size` more rows, so that rows divide evenly. The new rows train on nothing.

    They are clones of row 0, with a zero loss mask and `is_last_step` set. Mode "train_batch" gives them
    ids of their own, so that they join no real group. Mode "mini_batch" leaves the ids as they are.
    """
    if mode not in ("train_batch", "mini_batch"):
        raise ValueError(f"mode must be 'train_batch' or 'mini_batch', not {mode!r}")
    if pad_size < 0 or (pad_size and not len(batch)):
        raise ValueError(f"cannot pad a batch of {len(batch)} rows by {pad_size}")
    padded: dict[str, Any] = {}
    for name in (field.name for field in fields(batch)):
        column = getattr(batch, name)
        entries = column if isinstance(column, list) else [column]
        if any(isinstance(x, Tensor) and not x.is_cpu for x in entries):
            raise ValueError(f"pad_batch takes CPU batches only, and {name} is on another device")
        if name in ("uids", "trajectory_ids"):
            added = range(len(column), len(column) + pad_size) if mode == "train_batch" else ()
            padded[name] = column + [f"pad{row}" for row in added]
        elif isinstance(column, Tensor):
            padded[name] = torch.cat([column, column[:1].repeat_interleave(pad_size, 0)])
        else:
            clone = Tensor.clone if name in _IMAGES else list
            padded[name] = column + [clone(column[0]) for _ in range(pad_size)]
    padded["loss_mask"][len(batch) :] = False
    padded["is_last_step"][len(batch) :] = True
    return Batch(**padded)


def _micro_batches(batch: Batch, size: int, rank: int, ranks: int) -> Iterator[tuple[Tensor, Batch]]:
    """One rank's share of the rows, `size` at a time, as (indices, rows). Fully masked rows are left out."""
    batch = pad_batch(batch, -len(batch) % ranks, "mini_batch")
    for rows in torch.arange(len(batch)).view(ranks, -1)[rank : rank + 1].flatten().split(size):
        rows = rows[batch.loss_mask[rows].any(1)]
        if len(rows):
            yield rows, batch[rows]


def _share_prompts(batch: Batch) -> tuple[dict[str, Any], Tensor]:
    """One packed row in which each group's prompt stands once, with its completions behind it.

    Returns the model's inputs, and for each completion token, row by row, the index of the token that
    predicts it. A completion's last token predicts nothing, so it is left out. For the prompt [a, b] and
    the completions [c, d, e] and [f, g]:

        input_ids      a b c d f
        position_ids   0 1 2 3 2
        predictors     [1, 2, 3] and [1, 4]
    """
    groups = defaultdict(list)
    for row, (uid, prompt) in enumerate(zip(batch.uids, batch.prompt_ids, strict=True)):
        groups[uid, tuple(prompt)].append(row)  # the later turns of an episode differ in their prompts
    ids: list[int] = []
    positions: list[int] = []
    predictors = {}
    for (_, shared), rows in groups.items():
        ids += shared
        positions += range(len(shared))
        prompt_end = len(ids) - 1
        for row in rows:
            inputs = batch.completion_ids[row][:-1]
            predictors[row] = [prompt_end, *range(len(ids), len(ids) + len(inputs))]
            ids += inputs
            positions += range(len(shared), len(shared) + len(inputs))
    packed: dict[str, Any] = {"input_ids": torch.tensor([ids]), "position_ids": torch.tensor([positions])}
    if any(map(len, batch.pixel_values)):
        packed |= {key: [getattr(batch, key)[rows[0]] for rows in groups.values()] for key in _IMAGES}
    return packed, torch.tensor([i for row in range(len(batch)) for i in predictors[row]])
