"""Finds the line at which a task waits. This is done only when a wait is described."""

from __future__ import annotations

import asyncio
import gc
import sys
import traceback
from collections.abc import Iterator
from itertools import dropwhile, takewhile
from types import AsyncGeneratorType, CoroutineType, FrameType, GeneratorType

from ..base import NativeTask, trio_internals

Line = tuple[FrameType, int]

LIBRARY_PREFIXES = ("actorkit.", "supervisors.", "anyio.", "asyncio.", "trio.", "contextlib")
# A frame of one of these modules is the bottom of a task's stack. The frames below it belong to
# the event loop, and to the user's code that started the loop.
EVENT_LOOP_MODULES = frozenset(
    {"asyncio.events", "asyncio.runners", trio_internals.RUN_LOOP_MODULE, "uvloop"}
)
# These types have no attribute for what they wrap.
_WRAPPERS = (
    "async_generator_asend",
    "async_generator_athrow",
    "anext_awaitable",
    "coroutine_wrapper",
)


def innermost_user_line(task: NativeTask) -> Line | None:
    """Return the user's line that called actorkit, in the calling task or a suspended task."""
    coroutine = _coroutine_of(task)
    lines: Iterator[Line]
    if getattr(coroutine, "cr_running", False):
        stack = traceback.walk_stack(sys._getframe())
        lines = takewhile(lambda line: _module_of(line[0]) not in EVENT_LOOP_MODULES, stack)
    else:
        lines = reversed(list(lines_awaited_by(coroutine)))
    # The wait itself may be inside another package, such as a mailbox or a database driver.
    lines = dropwhile(lambda line: not _module_of(line[0]).startswith("actorkit."), lines)
    return _first_user_line(lines)


def suspended_user_line(task: NativeTask) -> Line | None:
    """Return the user's innermost line in a suspended task, whatever that line waits for."""
    return _first_user_line(reversed(list(lines_awaited_by(_coroutine_of(task)))))


def lines_awaited_by(awaitable: object) -> Iterator[Line]:
    """Yield the lines at which a coroutine is suspended, outermost first."""
    while True:
        while type(awaitable).__name__ in _WRAPPERS:
            awaitable = next(iter(gc.get_referents(awaitable)), None)
        if isinstance(awaitable, CoroutineType):
            frame, awaitable = awaitable.cr_frame, awaitable.cr_await
        elif isinstance(awaitable, AsyncGeneratorType):
            frame, awaitable = awaitable.ag_frame, awaitable.ag_await
        elif isinstance(awaitable, GeneratorType):
            frame, awaitable = awaitable.gi_frame, awaitable.gi_yieldfrom
            if frame is not None and awaitable is None:
                # Each of our generators that resumes a coroutine by hand keeps it under this name.
                awaitable = frame.f_locals.get("coroutine")
        else:
            return
        if frame is None:
            return
        yield frame, frame.f_lineno


def _first_user_line(lines: Iterator[Line]) -> Line | None:
    return next((it for it in lines if not _module_of(it[0]).startswith(LIBRARY_PREFIXES)), None)


def _coroutine_of(task: NativeTask) -> object:
    return task.get_coro() if isinstance(task, asyncio.Task) else task.coro


def _module_of(frame: FrameType) -> str:
    module: str = frame.f_globals.get("__name__", "")
    return module
