"""Follows the loop in grpo.py, and decides when the run is restored, logged and saved."""

import atexit
import signal
import sys
import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from plaingrpo import UserError
from plaingrpo.checkpoints.checkpoint import Checkpoint
from plaingrpo.checkpoints.model_folders import set_models_aside, write_models
from plaingrpo.checkpoints.own_state import own_state, refuse_lost_state, restore_state, variables_of
from plaingrpo.checkpoints.resume_command import how_to_continue
from plaingrpo.checkpoints.saver import Saver
from plaingrpo.checkpoints.snapshot import Snapshot, Training, restore_batch
from plaingrpo.config import Config
from plaingrpo.console import Interrupted, say
from plaingrpo.core import Record
from plaingrpo.journal import folder, summary, trackers
from plaingrpo.journal.evaluation import Evaluation
from plaingrpo.journal.logs import Logs, progress_bar
from plaingrpo.journal.run_config import describe
from plaingrpo.journal.warm_up import SavedSteps
from plaingrpo.model import Transformer
from plaingrpo.models.lora import refuse_frozen_twins
from plaingrpo.plan import Plan
from plaingrpo.ranks.ranks import Ranks
from plaingrpo.run_folder import disk, scripts
from plaingrpo.run_folder.outcome import best_metric, best_step
from plaingrpo.tasks.task import Task


class Journal(ExitStack):
    """A run's folder, as a context manager. Only rank 0 writes.

    However the block ends, the last finished update is in a checkpoint, with any state of an edit's own.
    """

    def __init__(self, cfg: Config, ranks: Ranks) -> None:
        super().__init__()
        if cfg.explain:
            raise UserError("explain=True trains nothing: pass that Config to main(), not to train()")
        trackers.check_installed(cfg)
        self._cfg = cfg
        self._ranks = ranks
        self._start = Path.cwd()  # a reward may change it
        self._signals_held = ExitStack()
        self._is_guarded = False
        self._has_begun = False
        self._is_step_open = False  # its update is made, but the loop has yet to run its last lines
        self._is_closing = False
        self.push(_without_traceback)

    # ------------------------------------------------------------------------ before the first update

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
        if any(theirs != inputs for theirs in ranks.gather(inputs)):
            raise UserError("the ranks see different models, data or reward files: give every node the same")
        say("\n".join([*summary.recipes(cfg), *summary.setting(cfg, plan, ranks.trainers)]))
        say(summary.hardware(cfg, model, self._config["dtype"]))

        if ranks.is_main:
            self.enter_context(folder.claimed(cfg, self._config, task.chat, self._start))
        self._folder = Path(ranks.from_main(self._config["output_dir"]))
        self._saved = folder.newest_checkpoint(self._folder, ranks)
        self._progress = folder.progress_so_far(self._saved, self._config, ranks)
        if self.step > plan.steps:
            raise UserError(f"the run has made {self.step} updates already: raise --max_steps to go on")
        self.logs = Logs(cfg, plan, ranks, task, self._folder, self._progress)

        advice = how_to_continue(self._folder)
        self._saver = Saver(self._folder, cfg, ranks, advice, self._saved.path.name if self._saved else None)
        self._open_trackers = self.enter_context(ExitStack())  # entered now, so that they close after a save
        self._began = time.perf_counter()

    def _guard(self) -> None:
        """From now on, the run is saved however it ends."""
        if not self._is_guarded:
            self._is_guarded = True
            self.enter_context(self._saver.guarding())
            atexit.register(self._at_exit)  # the caller may never finish the generator, nor close it
            self.callback(atexit.unregister, self._at_exit)

    def demonstrations(self) -> Any:
        """The task's batches for the warm-up, under a progress bar. A run that has had them gets none."""
        cfg = self._cfg
        batches = [] if self._saved and not self._saved.is_in_warm_up else self._task.demonstrations()
        if not batches:
            return []
        if cfg.sft_file:
            refuse_frozen_twins(self._model, self._task.chat, cfg, next(iter(batches)))
            self._guard()
        bar = self.enter_context(progress_bar(cfg, self._ranks, "warm-up", batches))
        if not cfg.sft_file:  # a tiny task's warm-up takes seconds, and is simply made again
            return bar
        training = partial(Training, cfg, self._task, self._ranks, self._model, None)
        return SavedSteps(bar, cfg, self._saver, training, self._saved)

    def add_warm_up(self, losses: list[float]) -> None:
        """Keep the loss of each supervised step for the summary."""
        self._warm_up_lines = summary.warm_up(self._cfg, losses, time.perf_counter() - self._began)

    def begin(self) -> None:
        """Restore the newest checkpoint, if any. Only now, since the lines before the loop may add state."""
        cfg = self._cfg
        ranks = self._ranks
        policy = self._policy
        saved = self._saved
        self._has_begun = True
        self._training = Training(cfg, self._task, ranks, self._model, policy.reference, policy.optimizer)
        self._variables = variables_of(self._loop)
        if saved and not saved.is_in_warm_up:
            self._training.restore(saved)
            restore_state(policy, saved, ranks)
            policy.batch = restore_batch(saved, self._task)
            say(f"Resuming from {saved.path}: {self.step} of {self._plan.steps} updates are done.")
        elif cfg.resume and not saved:
            say("Resuming from the start, since the run has no checkpoint.")
        if ranks.is_main:  # only now do an old run's logs and options change
            disk.rewind(self._folder, self._progress.log_sizes)
            folder.write_config(self._config)
            if saved and self.step < self._plan.steps:
                scripts.keep_program(self._folder, cfg.program.source, self.step)
                set_models_aside(self._folder)
        ranks.send_weights(self._model, to_all=True)
        self._mark()
        self._guard()
        self.enter_context(self._signals_held)
        self.callback(self._finish_step)
        if not self.step:  # so that a resume never repeats the user's warm-up
            self._saver.save()

        if ranks.is_main:
            for name in {*(cfg.report_to or ())}:
                tracker = trackers.OPEN[name](self._folder, self._config)
                self.logs.trackers.append(self._open_trackers.enter_context(tracker))
        bar = progress_bar(cfg, ranks, "GRPO", total=self._plan.steps, initial=self.step, unit="update")
        self.logs.bar = self.enter_context(bar)
        self._began = time.perf_counter()
        if self._progress.update or self._progress.unlogged:  # the run may have stopped just before logging
            self._log_update()

    def refuse_outside_the_loop(self) -> None:
        """Before `begin`, the weights and the logs of a resumed run are not yet its own."""
        if not self._has_begun:
            raise UserError("with flags, `train` must update and yield only from `for step in schedule` on")

    # ------------------------------------------------------------------------ a step

    @property
    def step(self) -> int:
        """How many updates are done."""
        return self._progress.step

    def follow(self, loop: Generator[Record, None, None], policy: Any) -> Iterator[Record]:
        """Run `train` of grpo.py, and yield the records that the logs get."""
        self._loop = loop
        self._policy = policy
        for record in loop:
            self.refuse_outside_the_loop()
            if record.get("mode") == "eval":
                yield self._end_evaluation(record)
                self.logs.start_step()
            else:
                self.logs.add_own(record)
                yield from self._end_update()
        self.refuse_outside_the_loop()
        self._mark()
        self._saver.save()

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Around the code that moves the weights. Signals wait from here to the loop's `yield`."""
        self.refuse_outside_the_loop()
        self._check_own_state()  # what cannot be saved is refused while the last update still can be
        self._signals_held.enter_context(self._saver.signals.held())
        with self._saver.moving_weights():
            yield
            if not self._is_step_open:  # an edit may update twice in a step
                self._progress.step += 1
            self._progress.evaluated = False
            self.logs.end_measuring()
            self._mark()
        self._is_step_open = True

    def _end_update(self) -> list[Record]:
        """Log the update, and let signals in again. Returns its record, if one is due."""
        if not (self._is_step_open and self._progress.update):
            return []
        self._mark()
        self.logs.bar.update()
        records = self._log_update()
        self._signals_held.close()
        self._ranks.send_weights(self._model)
        return records

    def _log_update(self) -> list[Record]:
        records = self.logs.write_update(self._is_due(self._cfg.logging_steps, self._cfg.logging_each_epoch))
        self._mark_and_save_if_due()
        return records

    def end_step(self) -> None:
        """The loop has run the last line of this step. An edit may have skipped its update or its `yield`."""
        if not self._is_step_open:
            with self.updating():
                pass
        if self._is_closing:
            self._mark()
            raise GeneratorExit
        self._end_update()
        self._is_step_open = False
        self._check_own_state()
        if self._has_own_state():
            self._mark_and_save_if_due()

    def _finish_step(self) -> None:
        """When a run is stopped at the loop's `yield`, any lines after that belong to the saved step too."""
        if self._is_step_open:
            self._is_closing = True
            with suppress(GeneratorExit):
                next(self._loop, None)

    def _has_own_state(self) -> bool:
        return bool(own_state(self._policy) or self._training.buffers())

    def _check_own_state(self) -> None:
        refuse_lost_state(self._policy, self._loop, self._variables, self._ranks)

    def _mark(self) -> None:
        """Tell the saver that the run could be saved as it is now."""
        self._saver.mark(self._snapshot)

    def _snapshot(self) -> Snapshot:
        if not self._is_closing:  # logging may have failed half way, so then the last mark's progress holds
            self._progress.log_sizes = disk.log_sizes(self._folder)
            self._marked_progress = asdict(self._progress)
        is_reused = self.step > 0 and not next(self._plan.portions(self.step)).is_new
        batch = self._policy.batch if is_reused else None
        return Snapshot(self._training, self._marked_progress, own_state(self._policy), batch)

    def _is_due(self, every: float, each_epoch: bool) -> bool:
        """Whether something that happens `every` so many updates, and after the last, happens now."""
        return self.step == self._plan.steps or self.step % self._plan.interval(every, each_epoch) == 0

    def _mark_and_save_if_due(self) -> None:
        self._mark()
        if self._is_due(self._cfg.save_steps, self._cfg.save_each_epoch):
            self._saver.save()

    # ------------------------------------------------------------------------ evaluating and ending

    @property
    def can_evaluate(self) -> bool:
        """Whether the run has held-out rows, and has yet to evaluate these weights."""
        return bool(self._held_out) and self._has_begun and not self._progress.evaluated

    def evaluation(self) -> Evaluation:
        """What collects an evaluation's results, batch by batch."""
        rows = sum(map(len, self._held_out))
        bar = progress_bar(self._cfg, self._ranks, "evaluating", total=rows, unit="prompt", delay=2)
        self.enter_context(bar)
        return Evaluation(self._cfg, self._held_out, self.step, self._ranks, self._folder, bar)

    def _end_evaluation(self, record: Record) -> Record:
        """An edit's own state is whole only between steps, so a run with any evaluates again on --resume."""
        self._progress.evaluated = True
        published = self.logs.publish("eval", record)
        if not self._has_own_state():
            self._mark_and_save_if_due()
        if self._cfg.load_best_model_at_end and best_metric(self._config) not in published:
            names = ", ".join(name for name in published if name.startswith("eval_"))
            raise UserError(f"--metric_for_best_model {self._cfg.metric_for_best_model} is none of: {names}")
        if self._best_step() == self.step:
            self._saver.save()
        return published

    def _best_step(self) -> int | None:
        return self._ranks.from_main(best_step(self._folder) if self._ranks.is_main else None)

    def finish(self) -> None:
        """Write final/ and the adapter, and sum the run up."""
        self.logs.bar.close()
        seconds = time.perf_counter() - self._began
        best = self._best_step()
        if best and (self._ranks.is_main or self._ranks.shards):  # those that write the model
            self._training.restore(Checkpoint(self._folder / f"checkpoint-{best}"))
        write_models(self._folder, self._model, self._task.chat, self._config["model"], self._ranks)
        if self._ranks.is_main:
            tools = self._config["tools"]
            say(summary.closing(self._folder, self._plan.steps, seconds, self._warm_up_lines, tools))

    def _at_exit(self) -> None:
        self.__exit__(GeneratorExit, GeneratorExit(), None)


def _without_traceback(_kind: object, error: BaseException | None, _trace: object) -> None:
    """Spare a notebook the traceback of a Ctrl-C that came before there was anything to save."""
    if type(error) is KeyboardInterrupt and hasattr(sys, "ps1"):
        raise Interrupted(signal.SIGINT) from None
