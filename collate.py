"""From lists of tokens to tensors. In four sections:

- Examples: `collate` pads sequences, or lays them end to end as one pack.
- The prefix tree: a pack in which shared beginnings stand once. Sampling and training both read these.
- Rollouts: what sampling leaves behind, and the batch that is made of it.
- The schedule: which rows go into each batch, and which completions into each update.

To follow a GRPO step, read the last three. The first serves the warm-up, and other supervised training.
Some names here have no caller in grpo.py. They are for loops of your own, and for the plaingrpo package.

Lengths are always explicit. No mask is derived from token values, so the pad id may be any token.

Shapes: N completions, T tokens in the longest.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from os.path import commonprefix
from typing import Any, Literal

import torch
from torch import Tensor

_IGNORE = -100  # the label of a token that is not trained on
_LOSS_MASKS = ("completion_mask", "assistant_masks")
_PER_TOKEN = ("input_ids", "labels", "position_ids", "attention_mask", *_LOSS_MASKS)
MAX_ROWS = 2**40  # more than any data has, so that a row and its repeat fit in one number
_IMAGES = ("pixel_values", "image_grid_thw")  # they differ in size, so they stay lists of tensors

Example = Mapping[str, Any]  # input_ids, and perhaps a completion_mask, labels or images
Place = tuple[Tensor, slice]  # where a micro-batch stands in an [N, T] tensor of its batch
_Sequence = dict[str, list[int]]  # input_ids, labels and position_ids


# ---------------------------------------------------------------------------- examples


def collate(
    examples: Sequence[Example],
    pad_token_id: int = 0,
    padding_free: bool = False,
    pad_to_multiple_of: int | None = None,
) -> dict[str, Any]:
    """`input_ids`, `labels`, `position_ids` and `attention_mask`: padded on the right, or as one pack.

    >>> collate([{"input_ids": [1, 2, 3]}, {"input_ids": [4, 5]}], padding_free=True)["position_ids"]
    tensor([[0, 1, 2, 0, 1]])

    Labels are not shifted. They are -100 on padding, and where `completion_mask` or `assistant_masks` is 0.
    """
    if not examples:
        raise ValueError("there are no examples to collate")
    if pad_to_multiple_of is not None and pad_to_multiple_of < 1:
        raise ValueError(f"pad_to_multiple_of must be at least 1, not {pad_to_multiple_of}")
    sequences = [_as_sequence(example, n) for n, example in enumerate(examples)]
    if padding_free:
        sequences = [_join(sequences)]

    multiple = pad_to_multiple_of or 1
    longest = max(len(sequence["input_ids"]) for sequence in sequences)
    width = math.ceil(longest / multiple) * multiple
    for sequence in sequences:
        gap = width - len(sequence["input_ids"])
        sequence["attention_mask"] = [1] * (width - gap) + [0] * gap
        sequence["input_ids"] += [pad_token_id] * gap
        sequence["labels"] += [_IGNORE] * gap
        sequence["position_ids"] += range(gap) if padding_free else [0] * gap  # in a pack, as a new sequence
    batch: dict[str, Any] = {}
    for key in sequences[0]:
        batch[key] = torch.tensor([sequence[key] for sequence in sequences]).long()

    if padding_free and any("position_ids" in example or "seq_lengths" in example for example in examples):
        del batch["attention_mask"]  # the positions say it all; a cache takes no mask, and others misread it
    for key in _IMAGES:
        if any(key in example for example in examples):
            batch[key] = [example.get(key, torch.empty(0)) for example in examples]
    return batch


def _as_sequence(example: Example, n: int) -> _Sequence:
    """Check example number n, and give it labels and positions."""
    unknown = sorted(set(example) - {*_PER_TOKEN, *_IMAGES, "seq_lengths"})
    if unknown:
        raise ValueError(f"example {n} has {unknown}, which cannot be collated")
    if "input_ids" not in example:
        raise ValueError(f"example {n} has no input_ids")
    ids = list(example["input_ids"])
    lengths = example.get("seq_lengths", [len(ids)])  # several, if the example is a pack already
    sizes = {"seq_lengths": sum(lengths)} | {key: len(example[key]) for key in _PER_TOKEN if key in example}
    for key, size in sizes.items():
        if size != len(ids):
            raise ValueError(f"example {n} has {len(ids)} input_ids, but its {key} covers {size}")
    if not all(example.get("attention_mask", ())):
        raise ValueError(f"example {n} is padded already: its attention_mask holds a 0")

    labels = list(example.get("labels", ids))
    for key in _LOSS_MASKS:
        if key in example:
            labels = [label if keep else _IGNORE for label, keep in zip(labels, example[key], strict=True)]
    positions = [position for length in lengths for position in range(length)]
    return {"input_ids": ids, "labels": labels, "position_ids": list(example.get("position_ids", positions))}


def _join(sequences: Sequence[_Sequence]) -> _Sequence:
    return {key: [value for sequence in sequences for value in sequence[key]] for key in sequences[0]}


def pack(examples: Sequence[Example], capacity: int) -> list[_Sequence]:
    """Join text examples into few packs of at most `capacity` tokens, ready for `collate`.

    First-fit decreasing: longest first, each goes into the first pack that has room.
    """
    sequences = [_as_sequence(example, n) for n, example in enumerate(examples)]
    for n, example in enumerate(examples):
        length = len(example["input_ids"])
        if length > capacity:
            raise ValueError(f"example {n} has {length} tokens, and a pack holds {capacity}")
        if any(key in example for key in _IMAGES):
            raise ValueError(f"example {n} has images: use collate(padding_free=True) to join those")
    packs: dict[int, list[_Sequence]] = {}
    room = torch.full((len(sequences),), capacity)
    for sequence in sorted(sequences, key=lambda sequence: -len(sequence["input_ids"])):
        length = len(sequence["input_ids"])
        fits = room[: len(packs) + 1] >= length  # the packs so far, and a new one
        first = int(fits.nonzero()[0])
        packs.setdefault(first, []).append(sequence)
        room[first] -= length
    return [_join(members) for members in packs.values()]


def next_token_targets(batch: Mapping[str, Any]) -> Tensor:
    """What each token of a collated batch predicts: the next label, or -100 at the end of its sequence."""
    positions = batch["position_ids"]
    goes_on = positions[:, 1:] > positions[:, :-1]
    targets = torch.full_like(batch["labels"], _IGNORE)
    targets[:, :-1] = batch["labels"][:, 1:].where(goes_on, _IGNORE)
    return targets


# ---------------------------------------------------------------------------- the prefix tree


def prefix_tree(
    sequences: Sequence[list[int]], **images: list[Tensor]
) -> tuple[dict[str, Any], list[list[int]]]:
    """The model's inputs for all sequences as one pack, and each one's path: the indices of its tokens.

    Sort the sequences, and write each from where it branches off the one before. The positions then tell
    attention who sees whom (`sequences` in model.py). For a b c d, a b e and a b c:

        input_ids      a b c d e
        position_ids   0 1 2 3 2
        paths          [0, 1, 2, 3], [0, 1, 4] and [0, 1, 2]
    """
    branches = []
    paths: list[list[int]] = [[] for _ in sequences]
    roots = []  # the sequences that share nothing with the one before; only those need their images
    size = 0  # of the pack so far
    for members in _with_same_images(len(sequences), images):
        previous = members[0]  # any will do: no path is filled in yet, so the first shares nothing
        for n in sorted(members, key=lambda n: sequences[n]):
            shared = paths[previous][: len(commonprefix([sequences[previous], sequences[n]]))]
            new = sequences[n][len(shared) :]
            branches.append({"input_ids": new, "position_ids": range(len(shared), len(sequences[n]))})
            paths[n] = shared + list(range(size, size + len(new)))
            if not shared:
                roots.append(n)
            size += len(new)
            previous = n
    inputs = collate(branches, padding_free=True)
    del inputs["labels"]
    for name, column in images.items():
        inputs[name] = [column[n] for n in roots]
    return inputs, paths


def _with_same_images(count: int, images: dict[str, list[Tensor]]) -> list[list[int]]:
    """The sequences that may share tokens: all, unless the same ids stand for different images."""
    found: dict[int | None, list[int]] = {}
    for n, pixels in enumerate(images.get("pixel_values", [torch.empty(0)] * count)):
        found.setdefault(id(pixels) if len(pixels) else None, []).append(n)  # a group has one tensor
    return list(found.values())


# ---------------------------------------------------------------------------- rollouts


@dataclass
class Completion:
    """What the model wrote after one prompt."""

    prompt_ids: list[int]
    ids: list[int]  # up to and including the token that ended it
    logps: list[float]  # under the distribution that was drawn from: after temperature, top-k and the like
    finish_reason: str  # "stop" (a stop id), "stop_string" or "length"
    replies: list[dict[str, Any]] = field(default_factory=list, repr=False)  # an environment's answer to it


@dataclass
class Rollout:
    """One attempt at a row of the data, and its reward.

    It is one completion, unless an environment replies. Then it is an episode, with a completion a turn.
    """

    row: int
    index: int  # within the group
    turns: list[Completion] = field(default_factory=list)
    scores: dict[str, float | None] = field(default_factory=dict)  # if it has several reward functions
    reward: float | None = None  # their weighted sum, or None if none gave a score
    metrics: dict[str, list[float]] = field(default_factory=dict)  # numbers that a reward wants logged
    extra: dict[str, Any] = field(default_factory=dict)  # anything else that it wants logged
    repeat: int = 0  # earlier groups of the batch on the same row, if you draw rows with replacement

    @property
    def group(self) -> int:
        """A number that only its group has. It is the row, unless that is repeated."""
        return self.row + self.repeat * MAX_ROWS


def new_groups(rows: Sequence[int], size: int) -> list[Rollout]:
    """`size` rollouts for each row, with nothing written yet. A row that comes again is a new group."""
    rollouts = []
    seen: Counter[int] = Counter()
    for row in rows:
        rollouts += [Rollout(row, index, repeat=seen[row]) for index in range(size)]
        seen[row] += 1
    return rollouts


def groups_of(rollouts: list[Rollout]) -> list[list[Rollout]]:
    """The rollouts of each group, which stand next to each other."""
    return [list(group) for _, group in groupby(rollouts, lambda rollout: rollout.group)]


@dataclass(kw_only=True)
class Batch:
    """Rollouts as tensors on the CPU, with one entry for each completion. NaN means "not known"."""

    prompt_ids: list[list[int]]
    completion_ids: list[list[int]]
    pixel_values: list[Tensor]  # each [tiles, 3, height, width], and empty without images
    image_grid_thw: list[Tensor]  # each [images, 3]
    loss_mask: Tensor  # [N, T] bool: the tokens that are trained on
    sampler_logps: Tensor  # [N, T] as the sampler reported them
    old_logps: Tensor  # [N, T] log π_old
    ref_logps: Tensor  # [N, T] log π_ref
    is_last_step: Tensor  # [N] bool: the completion is its rollout's last turn, as all are without episodes
    rewards: Tensor  # [N] the rollout's, on its last turn
    advantages: Tensor  # [N], or [N, T] if a completion's tokens differ
    weights: Tensor  # [N] or [N, T]: each token's weight in the loss
    kl_weights: Any = None  # set it only for an objective whose KL term has weights of its own
    uids: list[Any]  # equal within a group: `Rollout.group`
    trajectory_ids: list[Any]  # equal within a rollout: its place in the list of rollouts
    extra: dict[str, Tensor] = field(default_factory=dict)  # your own columns, each [N] or [N, T]

    def __post_init__(self) -> None:
        if self.kl_weights is None:
            self.kl_weights = self.weights.clone()

    def __len__(self) -> int:
        return len(self.prompt_ids)

    def __getitem__(self, rows: Tensor) -> "Batch":
        """A new batch of the completions with these indices."""
        lists = {name: [column[n] for n in rows.tolist()] for name, column in _lists(self).items()}
        tensors = {name: column[rows] for name, column in _tensors(self).items()}
        return _with_columns(self, lists | tensors)

    def __setitem__(self, rows: Tensor, other: "Batch") -> None:
        """Overwrite the tensors at these indices with another batch's, which has just those completions."""
        ours = _tensors(self)
        for name, column in _tensors(other).items():
            where = rows if column.dim() == 1 else (rows, slice(column.shape[1]))
            ours[name][where] = column

    def images(self) -> dict[str, list[Tensor]]:
        """The image arguments for `log_probs`: none, if there is no image."""
        has_images = any(map(len, self.pixel_values))
        return {name: getattr(self, name) for name in _IMAGES} if has_images else {}

    def old_logps_or(self, logps: Tensor) -> Tensor:
        """log π_old. Where none is stored the model has not moved since sampling, so it is `logps`."""
        return torch.where(self.old_logps.isnan(), logps, self.old_logps)

    def groups(self) -> list[Tensor]:
        """The indices of each group's completions, which stand next to each other."""
        return [torch.tensor(list(group)) for _, group in groupby(range(len(self)), lambda n: self.uids[n])]


def _lists(batch: Batch) -> dict[str, list[Any]]:
    return {name: column for name, column in vars(batch).items() if isinstance(column, list)}


def _tensors(batch: Batch) -> dict[str, Tensor]:
    """All other columns, checked. Those of `extra` are named extra.NAME."""
    columns = {name: x for name, x in vars(batch).items() if name != "extra" and not isinstance(x, list)}
    for name, column in batch.extra.items():
        columns[f"extra.{name}"] = column
    N, T = batch.loss_mask.shape
    for name, column in columns.items():
        if not isinstance(column, Tensor) or column.shape not in [(N,), (N, T)]:
            found = list(column.shape) if isinstance(column, Tensor) else f"a {type(column).__name__}"
            raise ValueError(f"batch.{name} must be a tensor [N] or [N, T] = {[N, T]}, not {found}")
    return columns


def _with_columns(batch: Batch, columns: Mapping[str, Any]) -> Batch:
    """A new batch, from columns that are named as `_lists` and `_tensors` name them."""
    own = {name: column for name, column in columns.items() if not name.startswith("extra.")}
    extra = {name: columns[f"extra.{name}"] for name in batch.extra}
    return replace(batch, **own, extra=extra)


def per_token(values: Tensor, mask: Tensor, name: str) -> Tensor:
    """[N, T] and 0 outside the mask, from one value for each completion [N] or for each token [N, T]."""
    N, T = mask.shape
    if values.shape not in [(N,), (N, 1), (N, T)]:
        raise ValueError(f"{name} must be [N] or [N, T] = {[N, T]}, not {list(values.shape)}")
    columns = values[:, None] if values.dim() == 1 else values
    return columns.where(mask, 0)


def to_batch(rollouts: list[Rollout], **images: list[Tensor]) -> Batch:
    """Every completion of the rollouts, with all of its tokens in the loss mask."""
    turns = [turn for rollout in rollouts for turn in rollout.turns]
    owners = [n for n, rollout in enumerate(rollouts) for _ in rollout.turns]  # the rollout of each
    lengths = torch.tensor([len(turn.ids) for turn in turns])
    N = len(turns)
    T = int(lengths.max())
    sampler_logps = [turn.logps + [math.nan] * (T - len(turn.logps)) for turn in turns]
    is_last = torch.tensor([turn is rollout.turns[-1] for rollout in rollouts for turn in rollout.turns])
    rewards = [math.nan if rollout.reward is None else rollout.reward for rollout in rollouts]
    no_images = [torch.empty(0)] * len(rollouts)
    return Batch(
        prompt_ids=[turn.prompt_ids for turn in turns],
        completion_ids=[turn.ids for turn in turns],
        pixel_values=[images.get("pixel_values", no_images)[n] for n in owners],
        image_grid_thw=[images.get("image_grid_thw", no_images)[n] for n in owners],
        loss_mask=torch.arange(T) < lengths[:, None],
        sampler_logps=torch.tensor(sampler_logps, dtype=torch.float64),
        old_logps=torch.full((N, T), math.nan, dtype=torch.float64),
        ref_logps=torch.full((N, T), math.nan, dtype=torch.float64),
        is_last_step=is_last,
        rewards=torch.tensor(rewards, dtype=torch.float64)[owners].where(is_last, math.nan),
        advantages=torch.zeros(N, dtype=torch.float64),
        weights=torch.zeros(N, dtype=torch.float64),
        uids=[rollouts[n].group for n in owners],
        trajectory_ids=owners,
    )


def micro_batches(batch: Batch, size: int, rank: int = 0, ranks: int = 1) -> Iterator[tuple[Place, Batch]]:
    """Cut this rank's share of a batch into pieces of `size` rollouts. Yields (place, piece).

    `place` indexes the piece in an [N, T] tensor of the batch. Fully masked completions are left out.
    A rank is one of several processes that share the work. By default there is only one.
    """
    trained = batch.loss_mask.any(1).nonzero()[:, 0].tolist()
    # An episode's turns stay together, so that the prefix tree holds its history once.
    rollouts = [list(turns) for _, turns in groupby(trained, lambda n: batch.trajectory_ids[n])]
    mine = rollouts[len(rollouts) * rank // ranks : len(rollouts) * (rank + 1) // ranks]
    for start in range(0, len(mine), size):
        indices = torch.tensor([n for turns in mine[start : start + size] for n in turns])
        piece = batch[indices]
        tokens = slice(max(map(len, piece.completion_ids)))  # as far as the piece's own longest completion
        trimmed = {name: x[:, tokens] if x.dim() == 2 else x for name, x in _tensors(piece).items()}
        yield (indices, tokens), _with_columns(piece, trimmed)


def pad_batch(batch: Batch, pad_size: int, mode: Literal["train_batch", "mini_batch"]) -> Batch:
    """A new batch with `pad_size` more completions, so that it divides evenly. They train on nothing.

    They are clones of the first, with a zero loss mask and `is_last_step` set. Mode "train_batch" gives them
    ids of their own, so that they join no real group. Mode "mini_batch" leaves the lists of ids as they are.
    """
    if mode not in ("train_batch", "mini_batch"):
        raise ValueError(f"mode must be 'train_batch' or 'mini_batch', not {mode!r}")
    if pad_size < 0 or (pad_size and not len(batch)):
        raise ValueError(f"cannot pad a batch of {len(batch)} completions by {pad_size}")
    new_ids = [f"pad{len(batch) + n}" for n in range(pad_size)] if mode == "train_batch" else []
    padded: dict[str, Any] = {}
    columns: dict[str, Any] = _lists(batch) | _tensors(batch)
    for name, column in columns.items():
        entries = column if isinstance(column, list) else [column]
        if any(isinstance(entry, Tensor) and not entry.is_cpu for entry in entries):
            raise ValueError(f"pad_batch takes CPU batches only, and {name} is on another device")
        if name in ("uids", "trajectory_ids"):
            padded[name] = column + new_ids
        elif isinstance(column, Tensor):
            padded[name] = torch.cat([column, column[:1].repeat_interleave(pad_size, 0)])
        else:
            clone = Tensor.clone if name in _IMAGES else list
            padded[name] = column + [clone(column[0]) for _ in range(pad_size)]
    padded["loss_mask"][len(batch) :] = False
    padded["is_last_step"][len(batch) :] = True
    return _with_columns(batch, padded)


# ---------------------------------------------------------------------------- the schedule


@dataclass(frozen=True)
class Portion:
    """The completions of a batch that a step trains on in one go. `Portion()` is a whole new batch."""

    batch_number: int = 0  # counted over the whole run
    index: int = 0  # which portion of that batch this is
    count: int = 1  # how many equal portions the batch has
    is_new: bool = True  # the batch has yet to be sampled
    left_in_step: int = 1  # portions from here to the end of the step, this one included
    scale: float = 1.0  # portions in the batch / portions in the step, since w is normalised over the batch

    def indices(self, batch: Batch) -> Tensor:
        """Those of its completions in the batch."""
        size = math.ceil(len(batch) / self.count)
        return torch.arange(len(batch))[self.index * size : (self.index + 1) * size]

    def left_for_later_steps(self, batch: Batch) -> list[Tensor]:
        """For a new batch: the indices of each portion that this step does not get to."""
        return [replace(self, index=n).indices(batch) for n in range(self.left_in_step, self.count)]


class Schedule:
    """The steps of a run: which rows each one samples, what it trains on, and when to evaluate.

    By default a batch is one update. It can also be larger or smaller than an update, and be used several
    times. So we count in portions: the largest number of completions that divides both sizes. With batches
    of 48 and updates of 32 a portion is 16, and batches a and b give three steps: (a0 a1) (a2 b0) (b1 b2).
    """

    def __init__(self, cfg: Any, row_count: int) -> None:
        """`cfg` is the Config of grpo.py. One pass over the `row_count` rows of the task is an epoch."""
        self.cfg = cfg
        self.row_count = row_count
        self.steps: int = cfg.max_steps

        update_size = cfg.per_device_train_batch_size * cfg.gradient_accumulation_steps
        self.batch_size: int = cfg.generation_batch_size or update_size
        portion_size = math.gcd(self.batch_size, update_size)
        self.portions_in_batch: int = self.batch_size // portion_size
        self.portions_in_step: int = update_size // portion_size
        self.uses_of_batch: int = self.portions_in_batch * cfg.num_iterations  # counted in portions

        self.rows_in_batch: int = self.batch_size // cfg.num_generations
        if self.batch_size % cfg.num_generations or cfg.num_generations < 2:
            raise ValueError(
                f"a batch of {self.batch_size} completions must be whole groups of at least 2, and "
                f"num_generations is {cfg.num_generations}"
            )
        self.batches_in_epoch: int = row_count // self.rows_in_batch  # as in TRL, a short last one is dropped
        self.uses_in_epoch = self.batches_in_epoch * self.uses_of_batch
        self.steps_in_epoch: int = math.ceil(self.uses_in_epoch / self.portions_in_step)
        if self.steps and not self.steps_in_epoch:
            raise ValueError(
                f"a batch takes {self.rows_in_batch} prompts ({self.batch_size} completions in groups of "
                f"{cfg.num_generations}), but the task has {row_count}. Add data, or lower the batch size."
            )

        self._generator = torch.Generator()
        self._epoch = -1  # the last that was shuffled
        self._order = torch.empty(0)  # of the rows, in that epoch

    def __iter__(self) -> Iterator[int]:
        return iter(range(self.steps))

    def evaluates_at(self, step: int) -> bool:
        """Whether to evaluate once this many updates are made."""
        every = self.cfg.eval_steps or self.steps
        return step == self.steps or step % every == 0

    def portions(self, step: int) -> Iterator[Portion]:
        """What a step trains on. No step crosses into the next epoch, so an epoch's last may be short."""
        epoch, step_in_epoch = divmod(step, self.steps_in_epoch)
        start = step_in_epoch * self.portions_in_step
        end = min(start + self.portions_in_step, self.uses_in_epoch)
        for n in range(start, end):  # n counts the portions that this epoch trains on
            batch_in_epoch, use = divmod(n, self.uses_of_batch)
            yield Portion(
                batch_number=epoch * self.batches_in_epoch + batch_in_epoch,
                index=n % self.portions_in_batch,
                count=self.portions_in_batch,
                is_new=use == 0,
                left_in_step=end - n,
                scale=self.portions_in_batch / (end - start),
            )

    def rows(self, batch_number: int) -> list[int]:
        """The rows of the task that a batch samples from. Each epoch has an order of its own."""
        epoch, batch_in_epoch = divmod(batch_number, self.batches_in_epoch)
        if not 0 <= self._epoch <= epoch:  # at first, and to go back, start again from the seed
            self._epoch = -1
            self._generator.manual_seed(self.cfg.seed)
        while self._epoch < epoch:  # one generator shuffles each epoch in turn, as in TRL
            self._order = torch.randperm(self.row_count, generator=self._generator)
            self._epoch += 1
        start = batch_in_epoch * self.rows_in_batch
        return self._order[start : start + self.rows_in_batch].tolist()
