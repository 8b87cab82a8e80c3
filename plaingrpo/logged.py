"""The policy and the plan of a run that has a folder. They tell its journal what the loop in grpo.py does."""

import copy
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import islice
from typing import Any

from torch import Tensor

from plaingrpo.checkpoints.own_state import own_state
from plaingrpo.collate import Batch, Portion, Rollout, groups_of
from plaingrpo.core import Record
from plaingrpo.journal.evaluation import Evaluation
from plaingrpo.journal.journal import Journal
from plaingrpo.journal.metrics import add_own
from plaingrpo.plan import Plan
from plaingrpo.policy import Policy
from plaingrpo.tasks.task import Task


class LoggedPlan(Plan):
    """It begins where the run stands, and knows that a step is over when the loop asks for the next."""

    journal: Journal

    def __iter__(self) -> Iterator[int]:
        self.journal.begin()
        for step in islice(super().__iter__(), self.journal.step, None):
            self.journal.logs.start_step()
            yield step
            self.journal.end_step()

    def portions(self, step: int) -> Iterator[Portion]:
        self.journal.refuse_outside_the_loop()
        return super().portions(step)

    def evaluates_at(self, step: int) -> bool:
        return self.journal.can_evaluate and super().evaluates_at(step)


class LoggedPolicy(Policy):
    """Each stage tells the journal what it has measured."""

    __slots__ = ("_rollouts", "journal")
    journal: Journal

    def score(self, rollouts: list[Rollout], task: Any) -> list[Rollout]:
        self.trainer_state = self.journal.logs.trainer_state()
        return super().score(rollouts, task)

    def weigh(self, rollouts: list[Rollout]) -> Batch:
        self._rollouts = rollouts
        logs = self.journal.logs
        logs.tally.keep("sampling_time", time.perf_counter() - logs.stage_began, sum)
        return super().weigh(rollouts)

    def backward(self, batch: Batch, portion: Portion) -> Record:
        """A new batch is logged only now, so that the logs show whatever an edit has made of it."""
        logs = self.journal.logs
        if portion.is_new:
            logs.add_rollouts(self._rollouts, batch)
        record = super().backward(batch, portion)
        trained = batch[portion.indices(batch)]
        with self._only_measuring():
            loss = self.batch_loss(record["logps"], trained)
        logs.tally.add_tokens(trained, record["logps"], record["entropy"], loss)
        logs.tally.keep("loss", record["loss"], sum)
        logs.stage_began = time.perf_counter()
        return record

    def clip_gradient(self) -> Tensor:
        norm = super().clip_gradient()
        self.journal.logs.note({"grad_norm": float(norm)})
        return norm

    def update(self, rate: float) -> None:
        cfg = self.cfg
        self.journal.logs.note({"learning_rate": rate})
        with self.journal.updating():
            super().update(rate)
            if cfg.sync_ref_model and (self.journal.step + 1) % cfg.ref_model_sync_steps == 0:
                self.sync_reference()

    def evaluate(self, task: Any, step: int) -> Record:
        """The loop names one held-out task. It stands for all that the run has, in batches."""
        if not task.is_for_evaluation:
            return super().evaluate(task, step)
        evaluation = self.journal.evaluation()
        with self.using(
            cfg=replace(self.cfg, per_device_train_batch_size=self.cfg.per_device_eval_batch_size)
        ):
            for part in evaluation.batches():
                record = super().evaluate(part, step)  # type: ignore[arg-type]
                add_own(evaluation.own, record, self.ranks)
                with self._only_measuring():
                    self._measure(record["rollouts"], part, step, evaluation)
        return {"mode": "eval", "step": step} | evaluation.result()

    def _only_measuring(self) -> AbstractContextManager[None]:
        """For stages that run only for the logs. What they do to an edit's own state is thrown away."""
        return self.using(**copy.deepcopy(own_state(self)))

    def _measure(self, rollouts: list[Rollout], task: Task, step: int, evaluation: Evaluation) -> None:
        """The loss and the entropy on held-out rollouts, and the greedy reward."""
        batch = self.weigh(rollouts)
        for indices, group in zip(batch.groups(), groups_of(rollouts), strict=True):
            batch[indices] = self.weigh(group)  # alone, so that the batch's size changes no number
        if self.reference:
            batch.ref_logps, _ = self.frozen_log_probs(self.reference, batch)
        logps, entropy = self.frozen_log_probs(self.model, batch)
        evaluation.add(rollouts, batch, logps, entropy, self.batch_loss(logps, batch))
        if self.cfg.eval_greedy:
            greedy = self.roll_out(task, task.rows, f"{self.cfg.seed} eval {step}", n=1, greedy=True)
            evaluation.add_greedy(self.score(greedy, task))
