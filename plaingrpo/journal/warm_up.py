"""The warm-up on --sft_file, which is saved and resumed as GRPO's updates are."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.optim import Optimizer

from plaingrpo import supervised
from plaingrpo.checkpoints.checkpoint import Checkpoint
from plaingrpo.checkpoints.saver import Saver
from plaingrpo.checkpoints.snapshot import Snapshot, Training
from plaingrpo.config import Config
from plaingrpo.console import say
from plaingrpo.journal.progress import Progress
from plaingrpo.plan import as_steps
from plaingrpo.ranks.ranks import Ranks


class SavedSteps(supervised.Steps):
    """`training` gives the tensors to save, once the optimizer is known. `saved` is where to go on from."""

    def __init__(
        self,
        batches: Any,
        cfg: Config,
        ranks: Ranks,
        saver: Saver,
        training: Callable[[Optimizer], Training],
        saved: Checkpoint | None,
    ) -> None:
        super().__init__(batches)
        self._save_every = as_steps(cfg.save_steps, len(batches))
        self._ranks = ranks
        self._saver = saver
        self._make_training = training
        self._saved = saved

    def begin(self, optimizer: Optimizer) -> None:
        self._training = self._make_training(optimizer)
        if self._saved:
            self._training.restore(self._saved, self._ranks)
            self._saver.on_disk = self._saved.path.name
            self.losses = Progress.from_json(self._saved.content["progress"]).warm_up_losses or []
            say(
                f"Resuming from {self._saved.path}: {len(self.losses)} of {len(self)} warm-up steps are done."
            )

    @contextmanager
    def updating(self, loss: float) -> Iterator[None]:
        with self._saver.moving_weights():
            yield
            self.losses.append(loss)
            self._saver.mark(lambda: Snapshot(self._training, Progress(warm_up_losses=self.losses)))
        done = len(self.losses)
        if done % self._save_every == 0 and done < len(self):  # checkpoint-0 follows the last
            self._saver.save()
