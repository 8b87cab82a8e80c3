"""The Schedule of collate.py under every option: ranks, epochs, a replay, and TRL's learning rates."""

import math
from collections.abc import Iterator
from types import SimpleNamespace

import torch

from plaingrpo import UserError
from plaingrpo.collate import Portion, Schedule
from plaingrpo.config import Config
from plaingrpo.console import warn


class Plan(Schedule):
    """It works out the sizes that a Schedule takes, and how many steps the run has."""

    def __init__(self, cfg: Config, rows: int, ranks: int = 1, recorded: int = 0) -> None:
        """`rows` prompts make an epoch. A replay has `recorded` groups, which it takes in order."""
        micro_size = cfg.per_device_train_batch_size * ranks
        micro_batches = cfg.steps_per_generation or cfg.gradient_accumulation_steps
        sizes = SimpleNamespace(**vars(cfg))
        sizes.per_device_train_batch_size = micro_size
        sizes.generation_batch_size = cfg.generation_batch_size or micro_size * micro_batches
        super().__init__(sizes, rows)
        self._recorded = recorded
        self._portion = Portion()  # the last that was handed out

        if cfg.max_steps < 0:
            self.steps = math.ceil(cfg.num_train_epochs * self.steps_in_epoch)
        if recorded and self.steps:
            self.steps = min(self.steps, self._steps_in_replay())
        sizes.eval_steps = self.interval(cfg.eval_steps, cfg.eval_each_epoch)
        if cfg.dynamic_sampling and self.steps and not recorded and rows == self.rows_in_batch:
            warn(f"--dynamic_sampling has no spare prompts, since each batch takes all {rows} rows.")

    def _steps_in_replay(self) -> int:
        epochs, rest = divmod(self._recorded // self.rows_in_batch, self.batches_in_epoch)
        available = epochs * self.steps_in_epoch + rest * self.uses_of_batch // self.portions_in_step
        if self.cfg.max_steps > available or not available:
            raise UserError(
                f"with these batch flags, the {self._recorded} groups of {self.cfg.replay} last for "
                f"{available} updates. Lower --max_steps or the batch size."
            )
        return available

    def interval(self, every: float | None, each_epoch: bool) -> int:
        """Options such as --save_steps and --save_each_epoch, as a number of updates."""
        return self.steps_in_epoch if each_epoch else as_steps(every or self.steps, self.steps)

    def portions(self, step: int) -> Iterator[Portion]:
        for portion in super().portions(step):
            self._portion = portion
            yield portion

    def rows(self, batch_number: int) -> list[int]:
        if self.cfg.shuffle_dataset and not self._recorded:
            return super().rows(batch_number)
        place = batch_number if self._recorded else batch_number % self.batches_in_epoch
        return list(range(place * self.rows_in_batch, (place + 1) * self.rows_in_batch))

    def cohorts(self) -> list[int]:
        """A number for each portion of the batch in hand: equal for those that always share their steps."""
        first = self._portion.batch_number % self.batches_in_epoch * self.uses_of_batch
        uses = torch.arange(first, first + self.uses_of_batch).view(-1, self.portions_in_batch)
        return (uses // self.portions_in_step).sum(0).tolist()


def as_steps(amount: float, steps: int) -> int:
    """Below 1, an amount is a share of the run's steps."""
    return math.ceil(amount * steps) if amount < 1 else int(amount)


def learning_rate(cfg: Config, step: int, steps: int) -> float:
    """The rate of update `step`, from 0. As in TRL, a rise starts at 0, and "constant" has no rise."""
    rise = as_steps(cfg.warmup_steps, steps)
    if step < rise and cfg.lr_scheduler_type != "constant":
        return cfg.learning_rate * step / rise
    done = (step - rise) / max(1, steps - rise)
    cosine = (1 + math.cos(math.pi * done)) / 2
    decays = {
        "linear": 1 - done,
        "cosine": cosine,
        "cosine_with_min_lr": cfg.min_lr_rate + (1 - cfg.min_lr_rate) * cosine,
    }
    return cfg.learning_rate * decays.get(cfg.lr_scheduler_type, 1.0)
