"""The bookkeeping of one evaluation: its batches, pass@k and the user's compute_metrics."""

import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from torch import Tensor

from plaingrpo import Json, UserError
from plaingrpo.collate import Batch, Rollout, groups_of
from plaingrpo.config import Config
from plaingrpo.console import excerpt, users_code
from plaingrpo.journal.metrics import Sums, Tally, means, pass_at_k, refuse_hiding
from plaingrpo.journal.rollouts import write_rollouts
from plaingrpo.ranks.ranks import Ranks
from plaingrpo.rewards.arguments import inputs_of
from plaingrpo.run_folder import json_values
from plaingrpo.run_folder.outcome import standard_error
from plaingrpo.tasks.task import Task

_TIMINGS = ("runtime", "samples_per_second", "steps_per_second")
_ALL = ""  # the label of the metrics over all held-out tasks


class _Predictions(dict[str, list[Any]]):
    """What compute_metrics gets: lists with an entry for each completion, by key or as attributes."""

    def __getattr__(self, name: str) -> list[Any]:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"there is no {name!r}, only {', '.join(self)}") from None


@dataclass
class Evaluation:
    """With several held-out tasks, each has metrics under its label. The plain names cover all rows."""

    cfg: Config
    tasks: list[Task]
    step: int
    ranks: Ranks
    folder: Path
    bar: Any

    def __post_init__(self) -> None:
        cfg = self.cfg
        self.own: Sums = {}  # what an edit has added to the batches' records
        self._started = time.perf_counter()

        group_size = cfg.num_generations_eval or cfg.num_generations
        self._rows_in_batch = math.ceil(cfg.per_device_eval_batch_size * self.ranks.trainers / group_size)
        powers_of_two = {2**n for n in range(group_size.bit_length())}
        self._ks = {f"pass@{k}": k for k in sorted(powers_of_two | {group_size})}

        self._rows = {task.label: len(task) for task in self.tasks}
        self._rows[_ALL] = sum(map(len, self.tasks))
        self._tallies = {label: Tally(cfg) for label in self._rows}
        self._unknown: set[str] = set()  # pass@k is left out unless it is known for every group what passes
        self._predictions = _Predictions()
        self._computed: Json = {}  # by compute_metrics

    def batches(self) -> Iterator[Task]:
        """Each batch, as a task that has only those rows."""
        for task in self.tasks:
            self._task = task
            for start in range(0, len(task), self._rows_in_batch):
                end = min(start + self._rows_in_batch, len(task))
                yield task.with_rows(range(start, end))
                self.bar.update(end - start)
        self.bar.close()

    def add(self, rollouts: list[Rollout], batch: Batch, logps: Tensor, entropy: Tensor, loss: Any) -> None:
        task = self._task
        later = {"greedy_reward", "reward_stderr", *_TIMINGS, *self._ks}
        for label in {_ALL, task.label}:
            tally = self._tallies[label]
            tally.add_rollouts(rollouts, task.has_episodes, later)
            tally.add_tokens(batch, logps, entropy, loss)
            tally.keep("loss", float(loss.total) / self._rows[label], sum)
            for group in groups_of(rollouts):
                rewards = [rollout.reward for rollout in group if rollout.reward is not None]
                tally.keep("reward_stderr", fmean(rewards) if rewards else None, standard_error)
                self._add_pass_at_k(tally, group)
        if self.ranks.is_main:
            head: Json = {"step": self.step, "mode": "eval"}
            if task.label:
                head["file"] = task.label
            write_rollouts(self.folder, head, rollouts, batch, task.data)
            self._compute_metrics(rollouts)

    def add_greedy(self, rollouts: list[Rollout]) -> None:
        for label in {_ALL, self._task.label}:
            self._tallies[label].add("greedy_reward", [rollout.reward for rollout in rollouts])

    def _add_pass_at_k(self, tally: Tally, group: list[Rollout]) -> None:
        right = self._task.functions.scorer.passes(group)
        if right is None:
            self._unknown.update(self._ks)
            return
        for name, k in self._ks.items():
            tally.add(name, [pass_at_k(len(right), sum(right), k) if k <= len(right) else None])

    def _compute_metrics(self, rollouts: list[Rollout]) -> None:
        """It sees a task's rows all at once, or under --batch_eval_metrics a batch at a time."""
        task = self._task
        function = task.functions.compute_metrics
        if function is None:
            return
        columns = inputs_of(rollouts, task.data) | {"rewards": [rollout.reward for rollout in rollouts]}
        for name, values in columns.items():
            self._predictions.setdefault(name, []).extend(values)
        is_last = rollouts[-1].row == len(task) - 1
        if not (is_last or self.cfg.batch_eval_metrics):
            return

        where = f"compute_metrics, at step {self.step},"
        keywords = {"compute_result": is_last} if self.cfg.batch_eval_metrics else {}
        with users_code(where):
            result = function(self._predictions, **keywords)
        self._predictions = _Predictions()
        if is_last:
            self._computed |= _labelled(task.label, _checked(result, where))

    def result(self) -> Json:
        """All metrics, with eval_ in front."""
        seconds = time.perf_counter() - self._started
        batches = sum(math.ceil(len(task) / self._rows_in_batch) for task in self.tasks)
        timings = (seconds, self._rows[_ALL] / seconds, batches / seconds)
        record = dict(zip(_TIMINGS, timings, strict=True))
        for label, tally in self._tallies.items():
            known = {name: x for name, x in tally.summary().items() if name not in self._unknown}
            record = _labelled(label, known) | record

        computed = self.ranks.from_main(self._computed)
        refuse_hiding(computed, record, "compute_metrics returned {}")
        record |= computed
        refuse_hiding(self.own, record, "`evaluate` set record[{}]")
        record |= means(self.own)
        return _labelled("eval", record)


def _labelled(label: str, metrics: Json) -> Json:
    return {f"{label}_{name}" if label else name: value for name, value in metrics.items()}


def _checked(result: Any, where: str) -> Json:
    """What compute_metrics returned, as JSON values, and without eval_ in front of the names."""
    if not isinstance(result, Mapping):
        raise UserError(f"{where} returned {excerpt(repr(result))}. Return a dict of metrics.")

    def otherwise(other: Any) -> None:
        if not isinstance(other, float):  # NaN and the infinities become null
            raise UserError(f"{where} returned {excerpt(repr(other))}. Return numbers.")

    metrics = {name.removeprefix("eval_"): x for name, x in json_values.as_json(result, otherwise).items()}
    if len(metrics) < len(result):
        raise UserError(f"{where} returned one name both with and without eval_ in front. Rename one.")
    return metrics
