"""Telling a task's slow clean-up from its work, so that the clean-up cannot hide a crash loop.

An error reaches the supervisor only after the `finally` and `__aexit__` blocks on its way. While
those await, their coroutines hold it, and the garbage collector can show it.
"""

import gc
import types
from collections.abc import Awaitable, Generator
from typing import Any

import anyio

from .incarnation import Incarnation


@types.coroutine
def track_failure_time(
    work: Awaitable[object], incarnation: Incarnation
) -> Generator[Any, Any, None]:
    """Await `work`. If it fails, set `work_ended_at` to when its error was first seen."""
    steps = work.__await__()
    seen: dict[int, tuple[BaseException, float]] = {}
    resume: Any = steps.send
    value: Any = None
    while True:
        try:
            request = resume(value)
        except StopIteration:
            return
        except BaseException as error:
            causes = (error, error.__context__, *getattr(error, "exceptions", ()))
            times = [seen[id(cause)][1] for cause in causes if id(cause) in seen]
            incarnation.work_ended_at = min([incarnation.work_ended_at, *times])
            raise
        seen = {id(each): seen.get(id(each), (each, anyio.current_time())) for each in _held(work)}
        try:
            resume, value = steps.send, (yield request)
        except BaseException as thrown:
            resume, value = steps.throw, thrown


def _held(coroutine: object) -> list[BaseException]:
    errors: list[BaseException] = []
    while isinstance(coroutine, types.CoroutineType):
        for held in gc.get_referents(coroutine):
            if isinstance(held, Exception) and held.__traceback__ is not None:
                errors.append(held)
        coroutine = coroutine.cr_await
    return errors
