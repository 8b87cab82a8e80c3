"""What the loop in grpo.py tells of each step, and what becomes of it: records, progress and checkpoints."""

import atexit
import json
import re
import signal
import sys
import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from tqdm import tqdm

from plaingrpo import UserError
from plaingrpo.checkpoints.checkpoint import Checkpoint
from plaingrpo.checkpoints.model_folders import keep_model_files, write_models
from plaingrpo.checkpoints.own_state import own_state, restore_state, state_digest, variables_of
from plaingrpo.checkpoints.resume_command import how_to_continue, python_line
from plaingrpo.checkpoints.saver import Saver
from plaingrpo.checkpoints.snapshot import Snapshot, Training, restore_batch
from plaingrpo.collate import Batch, Rollout
from plaingrpo.config import Config
from plaingrpo.console import Interrupted, is_interactive, say, warn
from plaingrpo.core import Record
from plaingrpo.journal import summary, trackers
from plaingrpo.journal.changes import earlier_functions, note_other_program, refuse_changes
from plaingrpo.journal.evaluation import Evaluation
from plaingrpo.journal.metrics import Tally
from plaingrpo.journal.own_metrics import OwnMetrics
from plaingrpo.journal.progress import Progress
from plaingrpo.journal.rollouts import write_rollouts
from plaingrpo.journal.run_config import describe
from plaingrpo.journal.warm_up import SavedSteps
from plaingrpo.model import Transformer
from plaingrpo.models.lora import refuse_frozen_twins
from plaingrpo.plan import Plan
from plaingrpo.ranks.ranks import Ranks
from plaingrpo.report import one_run
from plaingrpo.run_folder import disk, json_values, run_file, scripts
from plaingrpo.tasks.task import Task

# The metrics that the journal adds itself.
_OF_STEPS = {"step", "mode", "grad_norm", "learning_rate", "epoch", "num_tokens"}
_OF_STEPS |= {"step_time", "sampling_time", "communication_time"}
_FEW_RECORDS = 20  # a run with no more than these prints each
_PAUSE_ON_SCREEN = 0.1  # seconds between two states of a progress bar
_PAUSE_IN_A_FILE = 30


class Journal(ExitStack):
    """A run's folder, as a context manager. Only rank 0 writes.

    However the block ends, the last finished update is in a checkpoint, with any state of an edit's own.
    """

    def __init__(self, cfg: Config, ranks: Ranks) -> None:
        super().__init__()
        if cfg.explain:
            raise UserError("explain=True trains nothing: pass that Config to main(), not to train()")
        trackers.check_installed(cfg)
        self.has_begun = False
        self._cfg = cfg
        self._ranks = ranks
        self._start = Path.cwd()  # a reward may change it
        self._progress = Progress()
        self._own_metrics = OwnMetrics()
        self._warm_up_lines: list[str] = []  # for the summary
        self._trackers: list[trackers.Tracker] = []
        self._bar: Any = None
        self._is_open = False
        self._is_guarded = False
        self._signals_held = ExitStack()
        self._is_step_open = False  # its update is made, but the loop has yet to run its last lines
        self._is_closing = False
        self.push(self._point_to_python)

    # ------------------------------------------------------------------------ opening

    def open(self, cfg: Config, plan: Plan, model: Transformer, task: Task, held_out: list[Task]) -> None:
        """Claim the folder. On --resume, refuse whatever would change the run's numbers."""
        ranks = self._ranks
        self._cfg = cfg
        self._plan = plan
        self._model = model
        self._task = task
        self._held_out = held_out
        self._config = describe(cfg, plan, ranks.trainers, model, task, held_out, self._start)
        inputs = self._config["inputs"]
        inputs["program"] = cfg.program.file.name
        if any(theirs != inputs for theirs in ranks.gather(inputs)):
            raise UserError("the ranks see different models, data or reward files: give every node the same")
        say(summary.opening(cfg, plan, ranks.trainers))

        self._folder = Path(ranks.from_main(str(self._claim()) if ranks.is_main else ""))
        self._is_open = True
        self._resumed = self._newest_checkpoint() if cfg.resume else None
        advice = how_to_continue(self._folder, type(cfg), inputs["arguments"])
        self._saver = Saver(self._folder, cfg, ranks, advice)
        self._open_trackers = self.enter_context(ExitStack())  # entered now, so that they close after a save
        self._opened = time.perf_counter()

    def _claim(self) -> Path:
        cfg = self._cfg
        label = re.sub(r"[^\w.-]+", "-", cfg.run_name or cfg.task or "run")
        folder = disk.claim(self._start, cfg.output_dir, label, cfg.resume)
        self.enter_context(disk.locked(folder))
        self._config["output_dir"] = str(folder)
        if cfg.resume:
            before = run_file.read_run(folder)
            refuse_changes(before, self._config, type(cfg), self._task.chat.source, folder)
            note_other_program(before, self._config, cfg.program.source, folder)
        else:
            self._write_config(folder)
        if not disk.checkpoints(folder):
            scripts.keep_program(folder, cfg.program.source, None)
        keep_model_files(folder, self._task.chat, "model" in self._config["inputs"]["arguments"])
        self.callback(one_run.write_or_warn, folder)
        say(f"Run folder: {folder}")
        return folder

    def _write_config(self, folder: Path) -> None:
        disk.write(folder / "config.json", json.dumps(self._config, indent=2).encode() + b"\n")

    def _newest_checkpoint(self) -> Checkpoint | None:
        names = [path.name for path in disk.checkpoints(self._folder)]
        newest = self._ranks.from_main(names[-1] if names else None)
        if newest is None:
            return None
        if newest not in names:
            raise UserError(f"rank {self._ranks.rank} cannot see {self._folder / newest}")
        return Checkpoint(self._folder / newest)

    @property
    def has_checkpoint(self) -> bool:
        """Whether the run goes on from one that was saved after its warm-up."""
        return bool(self._resumed and self._resumed.content["progress"].get("warm_up_losses") is None)

    def _guard(self) -> None:
        """From now on, the run is saved however it ends."""
        if not self._is_guarded:
            self._is_guarded = True
            self.enter_context(self._saver.guarding())
            atexit.register(self._at_exit)  # the caller may never finish the generator, nor close it
            self.callback(atexit.unregister, self._at_exit)

    def progress_bar(self, label: str, steps: Any = None, **look: Any) -> Any:
        """A tqdm bar over `steps`, which only rank 0 draws."""
        quiet = self._cfg.disable_tqdm or not self._ranks.is_main
        pause = _PAUSE_ON_SCREEN if sys.stderr.isatty() else _PAUSE_IN_A_FILE
        bar = tqdm(steps, label, disable=quiet, leave=False, mininterval=pause, **look)
        return self.enter_context(bar)

    # ------------------------------------------------------------------------ before the first update

    def demonstrations(self) -> Any:
        """The task's, under a progress bar. A run that has had them gets none."""
        batches = [] if self.has_checkpoint else self._task.demonstrations()
        if not batches:
            return []
        if not self._cfg.sft_file:  # a tiny task's warm-up takes seconds, and is simply made again
            return self.progress_bar("warm-up", batches)
        refuse_frozen_twins(self._model, self._task.chat, self._cfg, next(iter(batches)))
        self._guard()
        bar = self.progress_bar("warm-up", batches)
        training = partial(Training, self._cfg, self._task, self._model, None)
        return SavedSteps(bar, self._cfg, self._ranks, self._saver, training, self._resumed)

    def add_warm_up(self, losses: list[float]) -> None:
        """Note the loss of each supervised step."""
        self._warm_up_lines = summary.warm_up(self._cfg, losses, time.perf_counter() - self._opened)
        if not (losses and self._cfg.sft_file):
            return
        weights = Training(self._cfg, self._task, self._model, None, None)  # its optimizer's memory is freed
        self._saver.mark(lambda: Snapshot(weights, Progress(warm_up_losses=losses)))
        if self._ranks.is_main:
            lines = [json.dumps({"step": step, "loss": loss}) + "\n" for step, loss in enumerate(losses, 1)]
            disk.write(self._folder / "warm-up.jsonl", "".join(lines).encode())

    def follow(self, loop: Generator[Record, None, None], policy: Any) -> Iterator[Record]:
        """Run `train` of grpo.py, and yield the records that the logs get."""
        self._loop = loop
        self._policy = policy
        for record in loop:
            if record.get("mode") == "eval":
                yield self._end_evaluation(record)
            else:
                self._own_metrics.log_added(record)
                yield from self._end_update()
        self._mark()
        self._saver.save()

    def begin(self) -> None:
        """Restore the newest checkpoint, if any. Only now, since the lines before the loop may add state."""
        policy = self._policy
        self.has_begun = True
        self._training = Training(self._cfg, self._task, self._model, policy.reference, policy.optimizer)
        self._variables = variables_of(self._loop)
        if self._resumed and self.has_checkpoint:
            self._load(self._resumed)
        elif self._cfg.resume and not self._resumed:
            origin = "the start, since the run has no checkpoint"
            say(f"Resuming from {origin}: 0 of {self._plan.steps} updates are done.")
        if self._ranks.is_main:  # only now do an old run's logs and options change
            disk.rewind(self._folder, self._progress.log_sizes)
            self._write_config(self._folder)
            if self._resumed and self.step < self._plan.steps:
                scripts.keep_program(self._folder, self._cfg.program.source, self.step)
        self._ranks.send_weights(self._model, self.step, to_all=True)
        self._mark()
        self._guard()
        self.enter_context(self._signals_held)
        self.callback(self._finish_step)
        if not self.step:  # so that a resume never repeats the user's warm-up
            self._saver.save()

        if self._ranks.is_main:
            for name in {*(self._cfg.report_to or ())}:
                tracker = trackers.OPEN[name](self._folder, self._config)
                self._trackers.append(self._open_trackers.enter_context(tracker))
        if self._plan.steps:
            self._bar = self.progress_bar("GRPO", total=self._plan.steps, initial=self.step, unit="update")
        self._started = time.perf_counter()
        self.start_step()
        if (
            self._progress.update or self._progress.unlogged
        ):  # the run may have stopped just before it logged a record
            self._log_update()

    def _load(self, saved: Checkpoint) -> None:
        self._progress = Progress.from_json(saved.content["progress"])
        if self.step > self._plan.steps:
            raise UserError(f"the run has made {self.step} updates already: raise --max_steps to go on")
        self._training.restore(saved, self._ranks)
        restore_state(self._policy, saved, self._ranks)
        self._policy.batch = restore_batch(saved, self._task)
        self._saver.on_disk = saved.path.name
        earlier = earlier_functions(run_file.read_run(self._folder), self._config, self.step)
        self._config["inputs"]["earlier_functions"] = self._ranks.from_main(earlier)
        if earlier and earlier[-1]["until"] == self.step and not self._progress.update:
            self._progress.start_record()  # so that no mean holds scores of both
        say(f"Resuming from {saved.path}: {self.step} of {self._plan.steps} updates are done.")

    # ------------------------------------------------------------------------ a step

    @property
    def step(self) -> int:
        """How many updates are done."""
        return self._progress.step

    @property
    def trainer_state(self) -> SimpleNamespace:
        """What TRL's reward functions know of the run's progress."""
        return SimpleNamespace(
            global_step=self.step,
            max_steps=self._plan.steps,
            epoch=self.step / max(1, self._plan.steps_in_epoch),
            num_input_tokens_seen=self._progress.num_tokens,
            is_world_process_zero=self._ranks.is_main,
        )

    def start_step(self) -> None:
        self._first_step = self.step
        self._tally = Tally()
        self._tally.add("sampling_time", [0.0], "sum")
        self._step_began = time.perf_counter()
        self._stage_began = self._step_began
        self._communication_before = self._ranks.seconds

    def note(self, metrics: dict[str, float]) -> None:
        """Numbers of the update in hand."""
        self._progress.note(metrics)
        self._progress.update |= metrics

    def end_sampling(self) -> None:
        self._tally.add("sampling_time", [time.perf_counter() - self._stage_began])

    def add_rollouts(self, rollouts: list[Rollout], batch: Batch) -> None:
        """Log a new generation batch."""
        tally = Tally()
        tally.add_rollouts(rollouts, self._task.has_episodes, self._cfg, _OF_STEPS)
        metrics = tally.summary(self._cfg)
        self.note(metrics)
        self._progress.num_tokens += sum(map(len, batch.prompt_ids + batch.completion_ids))
        if self._ranks.is_main:
            head = {"step": self.step, "mode": "train", "epoch_size": self._plan.row_count}
            write_rollouts(self._folder, head, rollouts, batch, self._task.data)
        why_it_cannot_learn = self._progress.streaks.add(rollouts, metrics, self._plan.batches)
        if why_it_cannot_learn:
            warn(why_it_cannot_learn)

    def add_tokens(self, batch: Batch, logps: Tensor, entropy: Tensor, terms: Any, loss: float) -> None:
        """Note what `backward` has found. `terms` are those of `grpo_loss`."""
        self._tally.add_tokens(batch, logps, entropy, terms, self._cfg)
        self._tally.add("loss", [loss], "sum")
        self._stage_began = time.perf_counter()

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Around the code that moves the weights. Signals wait from here to the loop's `yield`."""
        progress = self._progress
        self.note(self._tally.summary(self._cfg))
        self._check_own_state()  # what cannot be saved is refused while the last update still can be
        if self._ranks.world > 1:
            progress.note({"communication_time": self._ranks.seconds - self._communication_before})
        self._signals_held.enter_context(self._saver.signals.held())
        with self._saver.moving_weights():
            yield
            progress.step = self._first_step + 1
            progress.evaluated = False
            progress.note({"step_time": time.perf_counter() - self._step_began})
            self._mark()
        self._is_step_open = True

    def _end_update(self) -> list[Record]:
        """Log the update, and let signals in again. Returns its record, if one is due."""
        if not (self._is_step_open and self._progress.update):
            return []
        ours = self._progress.update.keys() | _OF_STEPS
        self._progress.own_of_update = self._own_metrics.collect(self._ranks, ours)
        self._mark()
        self._bar.update()
        records = self._log_update()
        self._signals_held.close()
        self._ranks.send_weights(self._model, self.step)
        return records

    def _log_update(self) -> list[Record]:
        if self._progress.update:
            self._append("updates.jsonl", "train", self._progress.update_line())
            self._progress.end_update()
        records = []
        if self._is_due(self._cfg.logging_steps, self._cfg.logging_each_epoch):
            counts = {"epoch": self.trainer_state.epoch, "num_tokens": self._progress.num_tokens}
            records.append(self._publish("train", self._progress.record() | counts))
            self._progress.start_record()
        self._mark()
        self._save_if_due()
        return records

    def end_step(self, step: int) -> None:
        """The loop has run the last line of this step. An edit may have skipped its update or its `yield`."""
        if self.step == step:
            with self.updating():
                pass
        if self._is_closing:
            self._mark()
            raise GeneratorExit
        self._end_update()
        self._is_step_open = False
        self._check_own_state()
        if self._has_own_state():
            self._mark()
            self._save_if_due()

    def _finish_step(self) -> None:
        """When a run is stopped at the loop's `yield`, any lines after that belong to the saved step too."""
        if self._is_step_open:
            self._is_closing = True
            with suppress(GeneratorExit):
                next(self._loop, None)

    def _has_own_state(self) -> bool:
        return bool(own_state(self._policy) or self._training.buffers())

    def _check_own_state(self) -> None:
        for name, digest in variables_of(self._loop, only=self._variables).items():
            if self._variables[name] != digest:
                raise UserError(
                    f"the variable {name} of `train` changes from step to step, and a resume would lose "
                    f"that. Make it policy.{name}, which is saved with the run."
                )
        state = own_state(self._policy)
        if state and len(set(self._ranks.gather(state_digest(state)))) > 1:
            raise UserError(
                f"policy.{', policy.'.join(state)}: the ranks differ in this, and a run saves it only once. "
                "Compute it outside `backward`'s micro-batches, where every rank sees the whole batch."
            )

    def _mark(self) -> None:
        """The run could be saved as it is now."""
        self._saver.mark(self._snapshot)

    def _snapshot(self) -> Snapshot:
        self._progress.log_sizes = disk.log_sizes(self._folder)
        is_reused = self.step > 0 and not next(self._plan.portions(self.step)).is_new
        batch = self._policy.batch if is_reused else None
        return Snapshot(self._training, self._progress, own_state(self._policy), batch)

    def _is_due(self, every: float, each_epoch: bool) -> bool:
        """Whether something that happens `every` so many updates, and after the last, happens now."""
        return self.step == self._plan.steps or self.step % self._plan.interval(every, each_epoch) == 0

    def _append(self, file: str, split: str, metrics: dict[str, Any]) -> dict[str, Any]:
        head = {"step": self.step, "mode": split}
        record: dict[str, Any] = json_values.finite(head | metrics)
        if self._ranks.is_main:
            disk.append(self._folder / file, [record])
        return record

    def _publish(self, split: str, metrics: dict[str, Any]) -> dict[str, Any]:
        """A record goes to metrics.jsonl, the trackers and the terminal."""
        record = self._append("metrics.jsonl", split, metrics)
        trackers.send(self._trackers, record)
        has_few_records = self._plan.steps / max(self._cfg.logging_steps, 1) <= _FEW_RECORDS
        if split == "eval" or self._cfg.disable_tqdm or has_few_records:
            say(summary.line(record))
        if record.get("reward") is not None:
            self._bar.set_postfix_str(f"reward {record['reward']:.3f}", refresh=False)
        return record

    def _save_if_due(self) -> None:
        if self._is_due(self._cfg.save_steps, self._cfg.save_each_epoch):
            self._saver.save()

    # ------------------------------------------------------------------------ evaluating and ending

    @property
    def can_evaluate(self) -> bool:
        """Whether the run has held-out rows, and has yet to evaluate these weights."""
        return bool(self._held_out) and self.has_begun and not self._progress.evaluated

    def evaluation(self) -> Evaluation:
        """What collects an evaluation's results, batch by batch."""
        bar = self.progress_bar("evaluating", total=sum(map(len, self._held_out)), unit="prompt", delay=2)
        return Evaluation(self._cfg, self._held_out, self.step, self._ranks, self._folder, bar)

    def _end_evaluation(self, record: Record) -> Record:
        """An edit's own state is whole only between steps, so a run with any evaluates again on --resume."""
        self._progress.evaluated = True
        published = self._publish("eval", record)
        if not self._has_own_state():
            self._mark()
            self._save_if_due()
        self.start_step()
        return published

    def finish(self) -> None:
        """Write final/ and the adapter, and sum the run up."""
        if self._bar is not None:
            self._bar.close()
        seconds = time.perf_counter() - self._started
        write_models(self._folder, self._model, self._task.chat, self._config["model"], self._ranks)
        if self._ranks.is_main:
            labels = [task.label for task in self._held_out]
            tools = self._config["tools"]
            say(summary.closing(self._folder, self._plan.steps, seconds, self._warm_up_lines, labels, tools))

    def _at_exit(self) -> None:
        self.__exit__(GeneratorExit, GeneratorExit(), None)

    def _point_to_python(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        """Spare a notebook the traceback of a Ctrl-C, and say if a resume lacks arguments from Python."""
        if type(error) is KeyboardInterrupt and is_interactive():  # there was nothing to save yet
            raise Interrupted(signal.SIGINT) from None
        if not isinstance(error, UserError) or not self._cfg.resume or self._is_open:
            return
        folder = self._start / Path(str(self._cfg.output_dir)).expanduser()
        arguments = run_file.read_run(folder)["inputs"]["arguments"]
        if arguments:
            line = python_line(folder, type(self._cfg), arguments)
            error.args = (
                f"{error}\nThe run was started from Python, and needs the same arguments:\n  {line}",
            )
