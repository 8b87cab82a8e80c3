"""A run's records: measured during a step, and then sent to its log files, its trackers and the terminal."""

import math
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from tqdm import tqdm

from plaingrpo import Json
from plaingrpo.collate import Batch, Rollout
from plaingrpo.config import Config
from plaingrpo.console import say
from plaingrpo.core import Record
from plaingrpo.journal import summary, trackers
from plaingrpo.journal.metrics import Tally, add_own, refuse_hiding
from plaingrpo.journal.progress import Progress
from plaingrpo.journal.rollouts import write_rollouts
from plaingrpo.plan import Plan
from plaingrpo.ranks.ranks import Ranks
from plaingrpo.run_folder import disk, json_values
from plaingrpo.tasks.task import Task

# The metrics of a training record that come from neither rollouts nor tokens.
_OF_STEPS = {"step", "mode", "grad_norm", "learning_rate", "epoch", "num_tokens"}
_OF_STEPS |= {"step_time", "sampling_time", "communication_time"}
_FEW_RECORDS = 20  # a run with no more than these prints each
_PAUSE_ON_SCREEN = 0.1  # seconds between two states of a progress bar
_PAUSE_IN_A_FILE = 30


def progress_bar(cfg: Config, ranks: Ranks, label: str, steps: Any = None, **look: Any) -> Any:
    """A tqdm bar over `steps`, which only rank 0 draws."""
    quiet = cfg.disable_tqdm or not ranks.is_main or look.get("total") == 0
    pause = _PAUSE_ON_SCREEN if sys.stderr.isatty() else _PAUSE_IN_A_FILE
    return tqdm(steps, label, disable=quiet, leave=False, mininterval=pause, **look)


@dataclass
class Logs:
    """Every rank measures the same numbers, and rank 0 alone writes them."""

    cfg: Config
    plan: Plan
    ranks: Ranks
    task: Task
    folder: Path
    progress: Progress

    def __post_init__(self) -> None:
        self.trackers: list[trackers.Tracker] = []
        self.bar: Any = None  # over the updates, once the loop has begun
        self._latest: dict[str, Record] = {}  # of each mode, since this start
        self._first_step = self.progress.step + 1
        self.start_step()

    def trainer_state(self) -> SimpleNamespace:
        """What TRL's reward functions know of the run's progress."""
        return SimpleNamespace(
            global_step=self.progress.step,
            max_steps=self.plan.steps,
            epoch=self.progress.step / max(1, self.plan.steps_in_epoch),
            num_input_tokens_seen=self.progress.num_tokens,
            is_world_process_zero=self.ranks.is_main,
        )

    # ------------------------------------------------------------------------ measuring a step

    def start_step(self) -> None:
        self.tally = Tally(self.cfg)
        self.tally.keep("sampling_time", 0.0, sum)
        self._step_began = time.perf_counter()
        self.stage_began = self._step_began
        self._communication_before = self.ranks.seconds

    def note(self, metrics: dict[str, float]) -> None:
        """Keep these numbers for the update's own line, and for the next record."""
        self.progress.note(metrics)
        self.progress.update |= metrics

    def add_rollouts(self, rollouts: list[Rollout], batch: Batch) -> None:
        """Log a new generation batch."""
        progress = self.progress
        tally = Tally(self.cfg)
        tally.add_rollouts(rollouts, self.task.has_episodes, _OF_STEPS)
        self.note(tally.summary())
        progress.num_tokens += sum(map(len, batch.prompt_ids + batch.completion_ids))
        if self.ranks.is_main:
            head = {"step": progress.step, "mode": "train", "epoch_size": self.plan.row_count}
            write_rollouts(self.folder, head, rollouts, batch, self.task.data)

    def end_measuring(self) -> None:
        """Call this once the weights have moved."""
        self.note(self.tally.summary())
        if self.ranks.world > 1:
            self.progress.note({"communication_time": self.ranks.seconds - self._communication_before})
        seconds = time.perf_counter() - self._step_began
        self.progress.note({"step_time": seconds})
        left = self.plan.steps - self.progress.step
        if left and self.progress.step == self._first_step:
            evaluating = self._latest.get("eval", {}).get("eval_runtime", 0)
            rest = left * seconds + math.ceil(left / self.plan.cfg.eval_steps) * evaluating
            say(f"At this pace, the rest of the run takes about {rest / 60:,.1f} minutes.")

    def add_own(self, record: Record) -> None:
        """Keep whatever an edit has added to the loop's record."""
        own = self.progress.own_of_update
        add_own(own, record, self.ranks)
        refuse_hiding(own, self.progress.update.keys() | _OF_STEPS, "the loop set record[{}]")

    # ------------------------------------------------------------------------ writing

    def write_update(self, is_record_due: bool) -> list[Record]:
        """Write the last update's line, if that is still to do. Returns the record, if one is due."""
        progress = self.progress
        if progress.update:
            self._append("updates.jsonl", "train", progress.take_update())
        if not is_record_due:
            return []
        counts = {"epoch": self.trainer_state().epoch, "num_tokens": progress.num_tokens}
        return [self.publish("train", progress.take_record() | counts)]

    def publish(self, split: str, metrics: Json) -> Record:
        """Send a record to metrics.jsonl, the trackers and the terminal."""
        record = self._append("metrics.jsonl", split, metrics)
        trackers.send(self.trackers, record)
        has_few_records = self.plan.steps / max(self.cfg.logging_steps, 1) <= _FEW_RECORDS
        if split == "eval" or self.cfg.disable_tqdm or has_few_records:
            say(summary.line(record))
        if split not in self._latest:
            group_size = self.cfg.num_generations_eval if split == "eval" else None
            say(summary.outlook(record, group_size or self.cfg.num_generations))
        self._latest[split] = record
        if record.get("reward") is not None:
            self.bar.set_postfix_str(f"reward {record['reward']:.3f}", refresh=False)
        return record

    def _append(self, file: str, split: str, metrics: Json) -> Record:
        record: Record = json_values.finite({"step": self.progress.step, "mode": split} | metrics)
        if self.ranks.is_main:
            disk.append(self.folder / file, [record])
        return record
