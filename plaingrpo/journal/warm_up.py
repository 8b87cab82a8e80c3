"""The warm-up on --sft_file, which is saved and resumed as GRPO's updates are."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torch.optim import Optimizer

from plaingrpo import Json, supervised
from plaingrpo.checkpoints.checkpoint import Checkpoint
from plaingrpo.checkpoints.saver import Saver
from plaingrpo.checkpoints.snapshot import Snapshot, Training
from plaingrpo.config import Config
from plaingrpo.console import say
from plaingrpo.plan import as_steps
from plaingrpo.run_folder import disk


@dataclass
class SavedSteps(supervised.Steps):
    cfg: Config
    saver: Saver
    make_training: Callable[[Optimizer | None], Training]  # the tensors to save, once the optimizer is known
    saved: Checkpoint | None  # where to go on from

    @contextmanager
    def running(self, optimizer: Optimizer) -> Iterator[list[float]]:
        self._training = self.make_training(optimizer)
        self._losses: list[float] = []
        if self.saved:
            self._training.restore(self.saved)
            self._losses = self.saved.content["progress"]["warm_up_losses"]
            done = f"{len(self._losses)} of {len(self.batches)} warm-up steps are done"
            say(f"Resuming from {self.saved.path}: {done}.")
        yield self._losses

        self._training = self.make_training(None)  # so that the optimizer's memory is freed
        self._mark()
        if self._training.ranks.is_main:
            records = [{"step": step, "loss": loss} for step, loss in enumerate(self._losses, 1)]
            text = "".join(json.dumps(record) + "\n" for record in records)
            disk.write(self.saver.folder / "warm-up.jsonl", text.encode())

    @contextmanager
    def updating(self) -> Iterator[None]:
        with self.saver.moving_weights():
            yield
            self._mark()
        done = len(self._losses)
        steps = len(self.batches)
        if done % as_steps(self.cfg.save_steps, steps) == 0 and done < steps:  # checkpoint-0 follows the last
            self.saver.save()

    def _mark(self) -> None:
        progress: Json = {"step": 0, "warm_up_losses": list(self._losses)}
        self.saver.mark(lambda: Snapshot(self._training, progress))
