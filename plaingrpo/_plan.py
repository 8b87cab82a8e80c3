"""Batch arithmetic: which prompts a generation batch holds, and which of its rows each update takes.

With TRL's letters, b rows make a micro-batch on each of W ranks, K micro-batches an update, and S a
generation batch. We count in *parts* of gcd(S, K) micro-batches, the largest piece that an update never
cuts. Parts depend only on the global sizes, so neither b nor W can change what an update sees.
"""

import math
from collections.abc import Sized
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from plaingrpo import UserError
from plaingrpo._console import count

if TYPE_CHECKING:
    from plaingrpo.grpo import Config


class Part(NamedTuple):
    generation: int  # counted over the whole run
    index: int  # type: ignore[assignment]  # which part of that generation batch
    is_new: bool  # the generation batch is yet to be sampled
    left_in_update: int  # parts from here to the end of the update, this one included


def _nearest(value: int, unit: int) -> str:
    below = value // unit * unit
    return f"{below} or {below + unit}" if below else str(unit)


def batch_sizes(cfg: "Config", ranks: int) -> tuple[int, int]:
    """The micro-batch size b and the generation batch size B."""
    b, K, G = cfg.per_device_train_batch_size, cfg.gradient_accumulation_steps, cfg.num_generations
    product = f"batch size {b} × {count(ranks, 'rank')} = {b * ranks}"
    if B := cfg.generation_batch_size:
        if B % (b * ranks) or B % G:
            divisor = (
                f"{product} (per_device_train_batch_size)" if B % (b * ranks) else f"num_generations {G}"
            )
            raise UserError(
                f"--generation_batch_size {B} is not a multiple of {divisor}. "
                f"The nearest that would work: {_nearest(B, math.lcm(b * ranks, G))}."
            )
        return b, B
    if S := cfg.steps_per_generation:
        if b * ranks * S % G:
            raise UserError(
                f"{product}, × steps_per_generation {S} = {b * ranks * S} completions, which is not a "
                f"multiple of num_generations {G}. The nearest --steps_per_generation that would work: "
                f"{_nearest(S, G // math.gcd(G, b * ranks))}."
            )
        return b, b * ranks * S
    b = G if b * ranks * K % G else b
    return b, b * ranks * K


class Plan:
    def __init__(self, cfg: "Config", rows: int, ranks: int = 1, recorded: int | None = None) -> None:
        """`rows` prompts make an epoch. A replay has `recorded` groups, which it takes in order."""
        self.cfg, self.rows, self.ranks, self.recorded = cfg, rows, ranks, recorded
        self.batch_size, self.generation_size = batch_sizes(cfg, ranks)
        self.update_size = self.batch_size * ranks * cfg.gradient_accumulation_steps
        self.eval_generations = cfg.num_generations_eval or cfg.num_generations
        self._prompts = self.generation_size // cfg.num_generations
        part = math.gcd(self.generation_size, self.update_size)
        self.parts_per_generation = self.generation_size // part
        self._parts_per_update = self.update_size // part
        self._visits = self.parts_per_generation * cfg.num_iterations  # parts trained on, per generation
        self._generations_per_epoch = rows // self._prompts
        self._parts_per_epoch = self._generations_per_epoch * self._visits
        self.steps_per_epoch = math.ceil(self._parts_per_epoch / self._parts_per_update)
        self.steps = (
            cfg.max_steps if cfg.max_steps >= 0 else math.ceil(cfg.num_train_epochs * self.steps_per_epoch)
        )
        if cfg.max_steps and not self.steps_per_epoch:
            raise UserError(
                f"a generation batch takes {count(self._prompts, 'prompt')} ({self.generation_size} "
                f"completions / num_generations {cfg.num_generations}), but the training data has "
                f"{rows}. Add data, or lower the batch size."
            )
        if recorded is not None and self.steps:
            self._fit_to_replay(recorded)
        self._orders: tuple[int, torch.Generator, Tensor] | None = None

    def _fit_to_replay(self, recorded: int) -> None:
        epochs, rest = divmod(recorded // self._prompts, self._generations_per_epoch)
        available = epochs * self.steps_per_epoch + rest * self._visits // self._parts_per_update
        if self.cfg.max_steps > available or not available:
            raise UserError(
                f"{self.cfg.replay} holds {count(recorded, 'training group')}, enough for "
                f"{count(available, 'update')} with these batch flags. Lower --max_steps or the batch size."
            )
        self.steps = min(self.steps, available)

    def parts(self, step: int) -> list[Part]:
        """The parts of update `step`. An update never crosses into the next epoch, so it may be short."""
        epoch, within = divmod(step, self.steps_per_epoch)
        start = within * self._parts_per_update
        end = min(start + self._parts_per_update, self._parts_per_epoch)
        return [
            Part(
                generation=epoch * self._generations_per_epoch + n // self._visits,
                index=n % self.parts_per_generation,
                is_new=n % self._visits == 0,
                left_in_update=end - n,
            )
            for n in range(start, end)
        ]

    def cut(self, batch: Sized) -> Tensor:
        """The indices of a generation batch's rows, [parts, rows in a part]."""
        return torch.arange(len(batch)).view(self.parts_per_generation, -1)

    def prompts(self, generation: int) -> list[int]:
        """The rows of the data in a generation batch. As in TRL, an epoch drops its short tail."""
        epoch, within = divmod(generation, self._generations_per_epoch)
        start = (within if self.recorded is None else generation) * self._prompts
        if self.recorded is not None or not self.cfg.shuffle_dataset:
            return list(range(start, start + self._prompts))
        if self._orders is None or self._orders[0] > epoch:
            self._orders = -1, torch.Generator().manual_seed(self.cfg.seed), torch.empty(0)
        reached, generator, order = self._orders
        for _ in range(epoch - reached):
            order = torch.randperm(self.rows, generator=generator)
        self._orders = epoch, generator, order
        return order[start : start + self._prompts].tolist()

    def bnpo_order(self, generation: int, mask: Tensor) -> Tensor:
        """TRL's micro-batches: rows sorted by length, among those that always share an update."""
        first = generation % self._generations_per_epoch * self._visits
        visits = torch.arange(first, first + self._visits).view(-1, self.parts_per_generation)
        updates = (visits // self._parts_per_update).sum(0)
        cohort = updates.repeat_interleave(math.ceil(len(mask) / self.parts_per_generation))[: len(mask)]
        return (cohort * (mask.shape[1] + 1) + mask.sum(1)).argsort(stable=True)

    def is_due(self, every: float | None, step: int) -> bool:
        """Whether something that happens `every` so many updates, and after the last, happens now."""
        if every is not None and every < 1:
            every = math.ceil(every * self.steps)
        return step == self.steps or (every is not None and step % every == 0)

    def __str__(self) -> str:
        if not self.steps:
            return "Plan: no updates, only evaluation."
        cfg = self.cfg
        passes = f", used {cfg.num_iterations} times" if cfg.num_iterations > 1 else ""
        ranks = f" on each of {self.ranks} ranks" if self.ranks > 1 else ""
        return (
            f"Plan: {count(self._prompts, 'prompt')} × {cfg.num_generations} = {self.generation_size} "
            f"completions at a time{passes}; {count(cfg.gradient_accumulation_steps, 'micro-batch')} of "
            f"{self.batch_size}{ranks} in an update; {count(self.steps, 'update')} "
            f"({self.steps / self.steps_per_epoch:.3g} epochs of {count(self.rows, 'prompt')})."
        )
