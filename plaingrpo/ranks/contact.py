"""Contact between torchrun's processes: joining, waiting for each other, and naming the one that failed.

Beside PyTorch's process groups there is torchrun's store of keys and values. It still answers when a rank
is dead or stuck, so each rank leaves its signs of life there, and the first to fail leaves the cause.
"""

import itertools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch

from plaingrpo import UserError
from plaingrpo.console import write

dist: Any = torch.distributed  # some builds of torch have none of its functions

_RUNS = itertools.count()  # the store outlives a run, so each run in a process needs keys of its own
# All in seconds:
_BEAT = 0.25  # between a rank's signs of life
_SILENCE = 1.5  # without one, and the rank counts as dead
_PATIENCE = 2  # after another rank has failed, in which this one may find that out by itself
_START_UP = 120  # at least, for all processes to start
_LAST_MEETING = 15  # for all to arrive at a last save; torchrun kills them after 30
_LAST_EXCHANGE = 60  # for each tensor of that save to arrive
_SHORTEST_PAUSE = 2e-5
_LONGEST_PAUSE = 2e-3

_STORE_IS_GONE = "the first node's torchrun is gone"


class Contact:
    """One rank's connection to the others."""

    def __init__(self, rank: int, world: int, timeout: int) -> None:
        self._rank = rank
        self._world = world
        self._timeout = timeout
        self._is_waiting = False
        self._is_ending = False
        self._own_failures: list[str] = []  # what this rank has tried to announce
        self.seconds = 0.0  # spent communicating, or waiting to

    @contextmanager
    def joined(self, last_words: Callable[[], str]) -> Iterator[None]:
        """If one rank fails, all say why and exit. One that is stuck calls `last_words` from a thread."""
        self._join()
        done = threading.Event()
        watcher = threading.Thread(target=self._watch, args=[done, last_words], daemon=True)
        watcher.start()
        try:
            yield
        except GeneratorExit:
            raise
        except BaseException as error:
            done.set()
            self.announce(error)
            raise
        finally:
            done.set()
            watcher.join(_LAST_MEETING)
            dist.destroy_process_group()

    def _join(self) -> None:
        """Join with gloo. Only the groups that carry a GPU's tensors need NCCL, and those come later."""
        start_up = timedelta(seconds=max(self._timeout, _START_UP))
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        try:
            store, _, _ = next(dist.rendezvous("env://", timeout=start_up))
            self._store = dist.PrefixStore(f"plaingrpo {attempt} {next(_RUNS)}", store)
            self._store.set(f"beat{self._rank}", "0 busy")
            self._store.wait([f"beat{rank}" for rank in range(self._world)])
            timeout = timedelta(seconds=self._timeout)
            dist.init_process_group("gloo", None, timeout, self._world, self._rank, self._store)
        except (RuntimeError, ValueError) as error:
            raise UserError(
                f"rank {self._rank} could not join the others: {error}. They first meet through gloo, so "
                "where you set NCCL_SOCKET_IFNAME, set GLOO_SOCKET_IFNAME too."
            ) from error

    def new_group(self, members: list[int], on_cuda: bool) -> Any:
        """Every rank must call this, also those that are no members."""
        with self.waiting():
            return dist.new_group(members, timedelta(seconds=self._timeout), "nccl" if on_cuda else "gloo")

    # ------------------------------------------------------------------------ waiting

    def exchange(self, operation: Callable[..., Any], *arguments: Any, **options: Any) -> None:
        """Run one of torch.distributed's collectives."""
        with self.waiting():
            wait_for(operation(*arguments, **options, async_op=True))

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Around anything that needs other ranks. If it fails, the error names the rank that is at fault."""
        self._is_waiting = True
        started = time.perf_counter()
        try:
            yield
        except RuntimeError as error:
            cause = self.failure_of_another() or self._who_hangs() or f"the ranks lost contact: {error}"
            raise UserError(cause) from error
        self._is_waiting = False
        self.seconds += time.perf_counter() - started

    @contextmanager
    def deadline(self) -> Iterator[None]:
        """Around an exchange of a last save, which on a GPU may queue behind one that never ends."""
        cause = "the last save got no answer from the GPU or a rank. The checkpoint before it is whole."
        timer = threading.Timer(_LAST_EXCHANGE, _exit, [cause])
        if self._is_ending:
            timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def all_say(self, words: str, members: range) -> bool:
        """Once in a run, at its end: whether these ranks all come here soon, and with the same words."""
        self._is_ending = True
        keys = [f"last{rank}" for rank in members]
        try:
            self._store.set(f"last{self._rank}", words)
            deadline = time.monotonic() + _LAST_MEETING
            while not self._store.check(keys):
                if time.monotonic() > deadline or self._who_is_silent():
                    return False
            return all(self._store.get(key).decode() == words for key in keys)
        except RuntimeError:
            return False

    # ------------------------------------------------------------------------ failing

    def announce(self, error: BaseException) -> None:
        """Tell the others why the run ends, unless one of them has done that already."""
        first_line = str(error).partition("\n")[0] or repr(error)
        words = f"on rank {self._rank}: {first_line}"
        self._own_failures.append(words)
        with suppress(RuntimeError):
            self._store.compare_set("failure", "", words)

    def _announced(self) -> str | None:
        try:
            return self._store.get("failure").decode() if self._store.check(["failure"]) else None
        except RuntimeError:
            return _STORE_IS_GONE

    def _watch(self, done: threading.Event, last_words: Callable[[], str]) -> None:
        """Give signs of life, and end this process, even if it is stuck, once another rank has failed."""
        ending: threading.Thread | None = None
        for beat in itertools.count(1):
            if done.wait(_BEAT):
                break
            with suppress(RuntimeError):
                self._store.set(f"beat{self._rank}", f"{beat} {'waiting' if self._is_waiting else 'busy'}")
            cause = self._announced()
            if cause and not ending and cause not in self._own_failures:
                ending = threading.Thread(target=_end, args=[cause, done, last_words], daemon=True)
                ending.start()

    def failure_of_another(self) -> str | None:
        """What a rank has announced, or else which one is dead."""
        cause = self._announced()
        if cause:
            return cause
        silence = self._who_is_silent()
        return self._announced() or silence

    def _beats(self) -> list[bytes]:
        return [self._store.get(f"beat{rank}") for rank in range(self._world)]

    def _who_is_silent(self) -> str | None:
        try:
            before = self._beats()
            time.sleep(_SILENCE)
            after = self._beats()
        except RuntimeError:
            return _STORE_IS_GONE
        for rank in range(self._world):
            if rank != self._rank and before[rank] == after[rank]:
                return f"rank {rank} was killed or is frozen."
        return None

    def _who_hangs(self) -> str | None:
        with suppress(RuntimeError):
            for rank, beat in enumerate(self._beats()):
                if beat.endswith(b"busy"):
                    return f"rank {rank} hangs: it missed --ddp_timeout {self._timeout} s."
        return None


def _end(cause: str, done: threading.Event, last_words: Callable[[], str]) -> None:
    if done.wait(_PATIENCE):
        return
    words = last_words()
    if not done.is_set():  # or else the main thread has found out after all, and tells the user
        _exit(cause + words)


def _exit(message: str) -> None:
    with suppress(OSError, UserError):
        write(f"error: {message}", sys.stderr)
    os._exit(2)


def wait_for(work: Any) -> None:
    """Wait in short sleeps, since Python cannot handle a signal while it is inside `wait`."""
    pause = _SHORTEST_PAUSE
    while not work.is_completed():
        time.sleep(pause)
        pause = min(1.5 * pause, _LONGEST_PAUSE)
    work.wait()
