"""When a checkpoint is written: when one is due, and however the run ends."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from plaingrpo import UserError
from plaingrpo.checkpoints.checkpoint import amend_checkpoint, write_checkpoint
from plaingrpo.checkpoints.signals import Signals
from plaingrpo.checkpoints.snapshot import Snapshot
from plaingrpo.checkpoints.tensor_files import TensorWriter
from plaingrpo.config import Config
from plaingrpo.console import Interrupted, write
from plaingrpo.ranks.ranks import Ranks
from plaingrpo.run_folder import disk
from plaingrpo.run_folder.outcome import best_step

_NOT_SAVED = "The last update could not be saved"


@dataclass
class Saver:
    """The loop marks each state that is whole. The last mark can be saved at any time, by any thread.

    Every rank makes the same calls. Rank 0 writes, and under --fsdp the other trainers send it their slices.
    """

    folder: Path
    cfg: Config
    ranks: Ranks
    how_to_continue: str
    on_disk: str | None  # the name of the checkpoint that was last written, or is resumed

    def __post_init__(self) -> None:
        self.signals = Signals(self._save_on_signal)
        self._lock = threading.RLock()  # held while the weights move, and while they are saved
        self._is_mid_step = False  # the weights are moving, or that has failed half way
        self._marked: Snapshot | None = None
        self._is_saved = False
        self._trouble: str | None = None  # with the last save, once that has been tried; "" if it worked

    def mark(self, snapshot: Callable[[], Snapshot]) -> None:
        """Only a rank that takes part in saving takes the snapshot."""
        if self.ranks.is_main or self.ranks.shards:
            with self._lock:
                self._is_saved = False
                self._marked = snapshot()

    @contextmanager
    def _undisturbed(self) -> Iterator[None]:
        """Signals and other threads wait for this block. Under --fsdp, all ranks enter it or none does."""
        with self.signals.held():
            self.ranks.before_moving_weights()  # without the lock: if a rank never comes, a thread must save
            with self._lock:
                yield

    @contextmanager
    def moving_weights(self) -> Iterator[None]:
        """Signals and saves wait for this block, which must end with a `mark`."""
        with self._undisturbed():
            self._is_mid_step = True
            self._marked = None
            yield
            self._is_mid_step = False

    def save(self) -> None:
        """Save the last mark. Signals wait for it."""
        with self._undisturbed():
            snapshot = self._unsaved()
            if snapshot:
                self._write(snapshot)

    def _unsaved(self) -> Snapshot | None:
        """Before the first update, only a user's warm-up is worth saving."""
        if self._marked and not self._is_saved and (self._marked.step or self.cfg.sft_file):
            return self._marked
        return None

    def _write(self, snapshot: Snapshot) -> None:
        path = self.folder / snapshot.name
        content, tensors = snapshot.contents()
        with TensorWriter(snapshot.own_tensors, self.ranks) as own:
            if snapshot.name != self.on_disk:
                with TensorWriter(tensors, self.ranks) as large:
                    if self.ranks.is_main:
                        write_checkpoint(path, content, large, own)
            elif self.ranks.is_main:  # the weights have not moved since
                amend_checkpoint(path, content, own)
        self.on_disk = snapshot.name
        self._is_saved = True
        if self.ranks.is_main and self.cfg.save_total_limit:
            best = f"checkpoint-{best_step(self.folder)}"
            for old in disk.checkpoints(self.folder)[: -self.cfg.save_total_limit]:
                if old.name != best:
                    disk.discard(old)

    # ------------------------------------------------------------------------ ending early

    @contextmanager
    def guarding(self) -> Iterator[None]:
        """If an error or a signal ends this block, the last mark is saved, and the user is told so."""
        self.ranks.last_words = self._save_at_the_end
        with self.signals.listening():
            try:
                yield
            except BaseException as error:
                self.signals.is_held = True
                cause = self.ranks.announce(error)
                self._save_and_tell(cause)
                if cause is error:
                    raise
                raise cause from error

    def _save_on_signal(self, signal: Interrupted) -> None:
        self.ranks.announce(signal)
        self._save_at_the_end()

    def _save_and_tell(self, error: BaseException) -> None:
        if isinstance(error, GeneratorExit) and not (self._marked and self._marked.step):
            return  # the caller wanted only the first evaluation
        words = self._save_at_the_end()
        if isinstance(error, (UserError, Interrupted)):
            error.args = (f"{error}{words}",)
        elif words:
            with suppress(OSError, UserError):
                write(words.strip(), sys.stderr)

    def _save_at_the_end(self) -> str:
        """Returns the lines that say where the run is saved, and how to go on. Several threads may ask."""
        with self._lock:
            is_marked_since = self._trouble == "" and self._unsaved() and not self.ranks.fsdp
            if self._trouble is None or is_marked_since:
                self._trouble = self._try_to_save()
        if not self.ranks.is_main:
            return ""
        found = disk.checkpoints(self.folder)
        newest = f"The run is saved in {found[-1]}." if found else "The run has no checkpoint yet."
        return f"\n{self._trouble}{newest} {self.how_to_continue}"

    def _try_to_save(self) -> str:
        """Save the last mark, and return the words for what went wrong, if anything did."""
        snapshot = self._unsaved()
        is_together = self.ranks.can_save_together(f"{snapshot and snapshot.name} after {self.on_disk}")
        if snapshot is None:
            return "The optimizer was stopped in mid-step. " if self._is_mid_step else ""
        if not is_together:
            return "" if snapshot.name == self.on_disk else f"{_NOT_SAVED}: --fsdp needs every trainer.\n"
        try:
            self._write(snapshot)
        except (UserError, MemoryError) as error:
            return f"{_NOT_SAVED}: {str(error) or 'out of memory.'}\n"
        return ""
