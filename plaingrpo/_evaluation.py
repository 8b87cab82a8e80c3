"""The bookkeeping of one evaluation: its batches, pass@k and the user's compute_metrics."""

import math
import time
from collections.abc import Iterator, Mapping
from typing import Any

from plaingrpo import UserError
from plaingrpo._console import users_code
from plaingrpo._data import Data
from plaingrpo._metrics import Tally, pass_at_k
from plaingrpo._rollouts import Rollout, groups_of
from plaingrpo._run import Run
from plaingrpo._scoring import inputs_of
from plaingrpo.collate import Batch


class _Predictions(dict[str, list[Any]]):
    """What compute_metrics gets: lists with an entry for each completion, by key or as attributes."""

    def __getattr__(self, name: str) -> list[Any]:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"there is no {name!r}, only {', '.join(self)}") from None


class Evaluation:
    def __init__(self, run: Run, data: Data) -> None:
        self.run, self.data, self.tally = run, data, Tally(run.cfg)
        self._started, self._batches = time.perf_counter(), 0
        self._predictions, self._theirs = _Predictions(), dict[str, Any]()

    def batches(self) -> Iterator[list[int]]:
        run = self.run
        size = math.ceil(run.cfg.per_device_eval_batch_size * run.ranks.trainers / run.plan.eval_generations)
        with run.progress_bar("evaluating", len(self.data), "prompt", delay=2) as bar:
            for start in range(0, len(self.data), size):
                rows = list(range(start, min(start + size, len(self.data))))
                run.stop_if_asked()
                yield rows
                bar.update(len(rows))

    def add(self, rollouts: list[Rollout], greedy: list[Rollout], batch: Batch) -> None:
        cfg, G = self.run.cfg, self.run.plan.eval_generations
        self._batches += 1
        self.tally.add_rollouts(rollouts)
        self.run.write_rollouts("eval", rollouts, batch, self.data)
        if greedy:
            self.tally.means["greedy_reward"].add(rollout.reward for rollout in greedy)
        for group in groups_of(rollouts):
            right = [rollout.reward >= cfg.pass_threshold for rollout in group if rollout.reward is not None]
            for k in sorted({G, *(2**n for n in range(G.bit_length()))}):
                self.tally.means[f"pass@{k}"].add(
                    [pass_at_k(len(right), sum(right), k)] if k <= len(right) else []
                )

        if self.run.compute_metrics is None or not self.run.ranks.is_main:
            return
        for name, values in (
            inputs_of(rollouts, self.data) | {"rewards": [r.reward for r in rollouts]}
        ).items():
            self._predictions.setdefault(name, []).extend(values)
        is_last = rollouts[-1].row == len(self.data) - 1
        if is_last or cfg.batch_eval_metrics:
            predictions, self._predictions = self._predictions, _Predictions()
            where = f"compute_metrics, at step {self.run.state.step},"
            with users_code(lambda: where):
                options = {"compute_result": is_last} if cfg.batch_eval_metrics else {}
                result = self.run.compute_metrics(predictions, **options)
            self._theirs = _checked(result, where) if is_last else {}

    def result(self) -> dict[str, Any]:
        seconds = time.perf_counter() - self._started
        record: dict[str, Any] = self.tally.summary()
        record |= {"runtime": seconds, "samples_per_second": len(self.data) / seconds}
        record |= {"steps_per_second": self._batches / seconds}
        theirs = self.run.ranks.from_main(self._theirs)
        if taken := sorted(record.keys() & theirs.keys()):
            raise UserError(
                f"compute_metrics returned {taken[0]!r}, which would hide ours. Choose another name."
            )
        return {f"eval_{name}": value for name, value in (record | theirs).items()}


def _checked(result: Any, where: str) -> dict[str, Any]:
    if not isinstance(result, Mapping):
        raise UserError(f"{where} returned {result!r:.60}. Return a dict of metrics.")
    metrics = {}
    for name, value in result.items():
        value = value.tolist() if hasattr(value, "tolist") else value
        if not isinstance(value, (int, float, str, list, dict, type(None))):
            raise UserError(f"{where} returned {value!r:.60} for {name!r}. Return numbers.")
        metrics[str(name).removeprefix("eval_")] = value
    return metrics
