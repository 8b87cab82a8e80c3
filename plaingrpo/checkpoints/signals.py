"""Turns Ctrl-C, SIGTERM and a closed terminal into an exception, except while the weights are moving."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from plaingrpo.console import Interrupted

_listeners: list["Signals"] = []  # several runs can be open in one process
_replaced: dict[int, Any] = {}  # the handlers from before
_forking = threading.local()


class Signals:
    """How one run takes signals. A first one that need not wait calls `save`, in a thread of its own."""

    def __init__(self, save: Callable[[Interrupted], object]) -> None:
        self.save = save
        self.received: int | None = None
        self.is_held = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        if not _replaced and _in_main_thread():
            _replace_handlers()
        _listeners.append(self)
        try:
            yield
        finally:
            _listeners.remove(self)
            if not _listeners and _in_main_thread():
                _restore_handlers()

    @contextmanager
    def held(self) -> Iterator[None]:
        """A signal waits until this block ends. One that a reward has swallowed is raised again here."""
        if self.is_held:  # by a block around this one
            yield
            return
        self._raise_if_received()
        self.is_held = True
        try:
            yield
        finally:
            self.is_held = False
        self._raise_if_received()

    def _raise_if_received(self) -> None:
        if self.received:
            raise Interrupted(self.received)


def _handle(number: int, _frame: object) -> None:
    not_yet_told = [listener for listener in _listeners if not listener.received]
    is_held = any(listener.is_held for listener in _listeners)
    for listener in not_yet_told:
        listener.received = number
        if not listener.is_held:
            # In a thread, since the exception may be slow to reach the loop: a reward may wait for others.
            threading.Thread(target=listener.save, args=[Interrupted(number)], daemon=True).start()
    if not_yet_told and not is_held:
        raise Interrupted(number)
    if not not_yet_told and number == signal.SIGINT:  # a second Ctrl-C never waits
        raise Interrupted(number)


def _in_main_thread() -> bool:
    """Only there may a handler be set."""
    return threading.current_thread() is threading.main_thread()


def _replace_handlers() -> None:
    _watch_forks()
    numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
        numbers.append(signal.SIGHUP)
    for number in numbers:
        _replaced[number] = signal.signal(number, _handle) or signal.SIG_DFL


def _restore_handlers() -> None:
    while _replaced:
        signal.signal(*_replaced.popitem())


@cache  # once in a process
def _watch_forks() -> None:
    """A process that a reward starts gets the usual handlers. Until it has them, its signals must wait."""

    def block() -> None:
        _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, list(_replaced))

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)

    def stop_listening() -> None:
        _listeners.clear()
        _restore_handlers()
        unblock()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=stop_listening)
