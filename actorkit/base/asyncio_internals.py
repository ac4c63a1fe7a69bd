"""Every private name of asyncio that actorkit uses. Most are for the simulator.

The canary test is in tests/core/test_internals.py.
"""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial
from selectors import SelectorKey
from typing import cast


def current_task_getter(
    loop: asyncio.AbstractEventLoop,
) -> Callable[[], asyncio.Task[object] | None]:
    """Return `asyncio.current_task` for this loop. Before 3.12 that is a slow Python function."""
    if sys.version_info >= (3, 12):
        return partial(asyncio.current_task, loop)
    return partial(asyncio.tasks._current_tasks.get, loop)  # type: ignore[attr-defined]


class SelectorLoop(asyncio.SelectorEventLoop):
    """asyncio's own event loop, with a hook where it would queue the timers that are due."""

    def queue_due_timers(self) -> None:
        raise NotImplementedError

    def _process_events(self, event_list: list[tuple[SelectorKey, int]]) -> None:
        super()._process_events(event_list)  # type: ignore[misc]
        self.queue_due_timers()


def awaited_future(task: asyncio.Task[object]) -> asyncio.Future[object] | None:
    future: asyncio.Future[object] | None = task._fut_waiter  # type: ignore[attr-defined]
    return future


def take_unretrieved_error(future: asyncio.Future[object]) -> BaseException | None:
    """Return the error that asyncio would log when it collects the future, and prevent that."""
    return future.exception() if future._log_traceback else None


def error_of(future: asyncio.Future[object]) -> BaseException | None:
    """Return the future's error, without marking it as retrieved."""
    return future._exception


def has_one_thread(executor: Executor) -> bool:
    return getattr(executor, "_max_workers", 1) == 1


def call_as_task(stand_in: asyncio.Future[object], function: Callable[[], object]) -> None:
    """Call a function between two steps. anyio works only while some task seems to be running."""
    loop, task = stand_in.get_loop(), cast("asyncio.Task[object]", stand_in)
    asyncio._enter_task(loop, task)
    try:
        function()
    finally:
        asyncio._leave_task(loop, task)
