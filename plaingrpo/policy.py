"""The Policy of grpo.py under every option: ranks, episodes, images, a replay, and other objectives.

Each method does its own work before and after it calls the method in grpo.py, so an edit there acts.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from plaingrpo import UserError, core, objective, out_of_memory, variants
from plaingrpo.collate import Batch, Place, Portion, Rollout, micro_batches, per_token
from plaingrpo.config import Config
from plaingrpo.core import Record
from plaingrpo.edits import is_edited, refuse_edits
from plaingrpo.fast import memory, zero_gradient
from plaingrpo.model import Transformer
from plaingrpo.plan import Plan, learning_rate
from plaingrpo.ranks.ranks import ALONE, Ranks
from plaingrpo.sampler import Sampling

# The real base is the Policy of whichever grpo.py is in use. `of` puts it there.
if TYPE_CHECKING:
    _Base = core.Policy
else:
    _Base = object

_WEIGHTS = "the number of trained weights, with --lora_r"
_ENTROPY = "for entropy_coef"  # the column of a micro-batch's `extra` that carries its entropy to the loss


class Policy(_Base):
    """The stages of grpo.py, for the tasks of `open_tasks` and with every option. `Policy.of` makes one."""

    # With slots, `vars(policy)` holds only what grpo.py has put there. A checkpoint relies on that.
    __slots__ = ("_is_greedy", "_last", "_loss", "_tokens", "plan", "ranks", "trainer_state")
    cfg: Config  # type: ignore[assignment]

    @classmethod
    def of(cls, model: Transformer, cfg: Config, ranks: Ranks = ALONE) -> Self:
        """The policy that trains this model."""
        objective.refuse_skipped_edits(cfg)
        if not _falls_straight(cfg):
            refuse_edits(cfg, ["Policy.learning_rate"], "--lr_scheduler_type or --warmup_steps")
        joined = type(cls.__name__, (cls, cfg.program.module.Policy), {})
        return joined(model, cfg, ranks)

    @out_of_memory("the size of the model, or use --lora_r")
    def __init__(self, model: Transformer, cfg: Config, ranks: Ranks) -> None:
        self.ranks = ranks
        self.plan: Plan | None = None
        self.trainer_state: Any = None  # the run's progress, for reward functions that ask
        self._is_greedy = False
        self._last: tuple[Any, str] = (None, "")  # the task and the seed of the newest rollouts
        self._tokens = 0  # that the mean entropy is taken over, for --entropy_coef
        self._loss = 0.0  # since the last clip
        super().__init__(model, cfg)  # type: ignore[arg-type]

    @contextmanager
    def using(self, **attributes: Any) -> Iterator[None]:
        """Inside the block, the policy has these in place of its own."""
        own = {name: getattr(self, name) for name in attributes}
        try:
            for name, value in attributes.items():
                setattr(self, name, value)
            yield
        finally:
            for name, value in own.items():
                setattr(self, name, value)

    def make_reference(self) -> Transformer:
        """It shares the frozen parameters, unless the program has a way of its own to make it."""
        if self.ranks.fsdp:
            refuse_edits(self.cfg, ["Policy.make_reference"], "--fsdp")
        if is_edited(self.cfg, "Policy.make_reference"):
            return super().make_reference()
        shared = {id(p): p for p in self.model.parameters() if not (p.requires_grad and self.ranks.trains)}
        return self.ranks.deepcopy(self.model, shared)

    # ------------------------------------------------------------------------ sample, score, weigh

    def roll_out(
        self, task: Any, rows: Sequence[int], seed: str, n: int | None = None, greedy: bool = False
    ) -> list[Rollout]:
        """Returns this rank's share of the rollouts. `score` gathers them all."""
        self._last = (task, seed)
        if task.data.groups:  # --replay reads them from a file
            return [rollout for row in rows for rollout in task.data.groups[row]]
        with self.using(_is_greedy=greedy):
            return super().roll_out(task, rows, seed, n)

    @out_of_memory("--sampler_batch_size")
    def add_turn(
        self, task: Any, rollouts: list[Rollout], seed: str, how: Sampling, **options: Any
    ) -> list[Rollout]:
        """And further turns, for as long as an environment replies."""
        rollouts = self.ranks.share(rollouts)
        _images(task, rollouts)  # reads them all now, and keeps them for this step
        model = self.ranks.for_sampling(self.model)
        if not rollouts:
            return []
        how = self._with_options(how, task)
        options |= {"prefill": memory.Memory()} if task.has_episodes else {}
        done = []
        with core.mode(model, "eval"), self.using(model=model.for_decoding()):
            for start in range(0, len(rollouts), how.batch_size):
                waiting = rollouts[start : start + how.batch_size]
                waiting = super().add_turn(task, waiting, seed, how, **options, **_images(task, waiting))
                done += waiting
                waiting = list(filter(task.ask_environment, waiting))
                while waiting:
                    super().add_turn(task, waiting, seed, how, **options, **_images(task, waiting))
                    waiting = list(filter(task.ask_environment, waiting))
        return done

    def _with_options(self, how: Sampling, task: Any) -> Sampling:
        cfg = self.cfg
        return replace(
            how,
            temperature=0 if self._is_greedy else how.temperature,
            top_k=cfg.top_k or how.top_k,
            top_p=min(cfg.top_p, how.top_p),
            min_p=cfg.min_p or how.min_p,
            stop_strings=[*how.stop_strings, *(cfg.stop_strings or ())],
            decode=how.decode or (lambda ids: task.chat.decode(ids, special=True)),
        )

    def score(self, rollouts: list[Rollout], task: Any) -> list[Rollout]:
        """A tied group teaches nothing, so under dynamic sampling (DAPO) another row's takes its place."""
        if task.data.groups:  # a replay has its rewards, and holds the groups that were kept
            return rollouts
        rollouts = self._scored(rollouts, task)
        if not self.cfg.dynamic_sampling or task.is_for_evaluation:
            return rollouts
        _, seed = self._last

        def attempt(rows: list[int]) -> list[Rollout]:
            return self._scored(self.roll_out(task, rows, seed), task)

        return variants.dynamic_sampling(rollouts, attempt, len(task), seed, self.cfg)

    def _scored(self, rollouts: list[Rollout], task: Any) -> list[Rollout]:
        for rollout, scores in zip(rollouts, task.scores(rollouts, self.trainer_state), strict=True):
            rollout.scores = scores
        return super().score(self.ranks.gather_rollouts(rollouts), task)

    def weigh(self, rollouts: list[Rollout]) -> Batch:
        batch = super().weigh(rollouts)
        task, _ = self._last
        for name, column in _images(task, rollouts).items():
            setattr(batch, name, [column[n] for n in batch.trajectory_ids])
        cohorts = self.plan.cohorts() if self.plan and not task.is_for_evaluation else []
        objective.reweigh(batch, rollouts, self.cfg, cohorts)
        return batch

    # ------------------------------------------------------------------------ forward and backward

    def forward(self, model: Transformer, batch: Batch) -> Iterator[tuple[Place, Batch, Tensor, Tensor]]:
        """This rank's share. Completions that probably have no gradient get micro-batches of their own."""
        for kind in self._by_advantage(batch):
            share = _share_of(kind, self.ranks)
            passes = micro_batches(share, self.cfg.per_device_train_batch_size)
            turns = self.ranks.in_step(model, [place for place, _ in passes])
            for _, (place, b, logps, entropy) in zip(turns, super().forward(model, share), strict=True):
                if self.cfg.skip_tied_groups and not self.ranks.fsdp:  # FSDP's ranks must keep in step
                    logps = zero_gradient.without_zero_gradient(logps)
                    entropy = zero_gradient.without_zero_gradient(entropy)
                if self.cfg.entropy_coef and logps.requires_grad:
                    b.extra[_ENTROPY] = entropy
                yield place, b, logps, entropy

    def _by_advantage(self, batch: Batch) -> list[Batch]:
        """The batch as the completions that have an advantage and those that have none, or else whole."""
        cfg = self.cfg
        if cfg.beta or cfg.entropy_coef or cfg.loss_type == "dppo" or not cfg.skip_tied_groups:
            return [batch]
        has_one = per_token(batch.advantages, batch.loss_mask, "advantages").any(1, keepdim=True)
        return [replace(batch, loss_mask=batch.loss_mask & kept) for kept in (has_one, ~has_one)]

    @out_of_memory("--per_device_train_batch_size or --per_device_eval_batch_size")
    def frozen_log_probs(self, model: Transformer, batch: Batch) -> tuple[Tensor, Tensor]:
        logps, entropy = super().frozen_log_probs(model, batch)
        return self._of_all_ranks(logps, batch), self._of_all_ranks(entropy, batch)

    def _of_all_ranks(self, values: Tensor, batch: Batch) -> Tensor:
        """From [N, T] with NaN where another rank has the number."""
        if self.ranks.world == 1:
            return values
        return self.ranks.sum(values.where(~values.isnan(), 0)).where(batch.loss_mask, math.nan)

    def batch_loss(self, logps: Tensor, batch: Batch) -> variants.Loss:  # type: ignore[override]
        old = batch.old_logps_or(logps.detach())
        tokens = variants.Tokens(
            logps, old, batch.ref_logps, batch.sampler_logps, batch.advantages, batch.loss_mask
        )
        plain = super().batch_loss(logps, batch)
        loss = objective.with_options(plain, tokens, batch.weights, batch.kl_weights, self.cfg)
        if _ENTROPY in batch.extra:
            bonus = self.cfg.entropy_coef * batch.extra[_ENTROPY].sum() / self._tokens
            return loss._replace(total=loss.total - bonus)
        return loss

    @out_of_memory("--per_device_train_batch_size")
    def backward(self, batch: Batch, portion: Portion) -> Record:
        indices = portion.indices(batch)
        trained = batch[indices]
        self._tokens = portion.count * int(trained.loss_mask.sum())
        record = super().backward(batch, portion)
        record["loss"] = float(self.ranks.sum(torch.tensor(record["loss"], dtype=torch.float64)))
        record["logps"] = self._of_all_ranks(record["logps"], trained)
        record["entropy"] = self._of_all_ranks(record["entropy"], trained)
        batch.old_logps[indices] = batch[indices].old_logps_or(record["logps"])
        self._loss += record["loss"]
        return record

    # ------------------------------------------------------------------------ clip and update

    @out_of_memory(_WEIGHTS)
    def clip_gradient(self) -> Tensor:
        loss = self._loss
        self._loss = 0.0
        if not math.isfinite(loss):
            raise UserError(
                f"an update has loss {loss:g}, so it was not applied. "
                "Check the scale of the rewards, or lower --learning_rate or --beta."
            )
        self.ranks.sum_gradients(self.model)
        return torch.tensor(self.ranks.agree_on(super().clip_gradient()), dtype=torch.float64)

    def learning_rate(self, step: int, steps: int) -> float:
        if _falls_straight(self.cfg):
            return super().learning_rate(step, steps)
        return learning_rate(self.cfg, step, steps)

    @out_of_memory(_WEIGHTS)
    def update(self, rate: float) -> None:
        super().update(rate)
        if self.model.device.type == "mps":  # it keeps memory for each new shape, and ours keep changing
            torch.mps.empty_cache()

    def sync_reference(self) -> None:
        """Move the reference's parameters a share of the way to the policy's."""
        assert self.reference
        for theirs, ours in zip(self.reference.parameters(), self.model.parameters(), strict=True):
            if theirs is not ours:
                theirs.detach().lerp_(ours.detach(), self.cfg.ref_model_mixup_alpha)


def _falls_straight(cfg: Config) -> bool:
    """Whether the learning rate is the one of grpo.py."""
    return cfg.lr_scheduler_type == "linear" and not cfg.warmup_steps


def _images(task: Any, rollouts: list[Rollout]) -> dict[str, list[Tensor]]:
    return task.images([rollout.row for rollout in rollouts])


def _share_of(batch: Batch, ranks: Ranks) -> Batch:
    """The batch, with the completions of the other ranks masked."""
    is_ours = torch.zeros(len(batch), 1, dtype=torch.bool)
    for (indices, _), _ in micro_batches(batch, max(1, len(batch)), ranks.rank, ranks.trainers):
        is_ours[indices] = True
    return replace(batch, loss_mask=batch.loss_mask & is_ours)
