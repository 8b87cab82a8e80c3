"""Runs the user's async rewards and tools, all on one event loop, since a client binds itself to its loop."""

import asyncio
import atexit
import os
import threading
from collections.abc import Awaitable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any


def wait_for(awaitables: Sequence[Awaitable[Any]]) -> list[Any]:
    """Await them together, and return their results."""
    loop = _loop_of(os.getpid(), threading.get_ident())
    if not _a_loop_is_running():
        return loop.run_until_complete(_together(awaitables))
    with ThreadPoolExecutor(1) as thread:  # a notebook has a loop of its own, and a thread can run only one
        return thread.submit(loop.run_until_complete, _together(awaitables)).result()


@cache
def _loop_of(process: int, thread: int) -> asyncio.AbstractEventLoop:
    """It outlives a run, as the user's clients do. Two threads or processes cannot share one."""
    loop = asyncio.new_event_loop()
    atexit.register(loop.close)
    return loop


def _a_loop_is_running() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


async def _together(awaitables: Sequence[Awaitable[Any]]) -> list[Any]:
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        return await asyncio.gather(*tasks)
    finally:  # if one has failed, the others must not wake up in a later run
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
