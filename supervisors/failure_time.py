"""Finding the time at which a task failed, which can be long before its clean-up ends.

A restart budget counts only running time. If a slow clean-up counted as running time, a task
that crashes at once and then cleans up for a minute would never exhaust its budget.

An error reaches the supervisor only after every `finally` and `__aexit__` on its way. While one of
those awaits, its coroutine holds the error. `gc.get_referents` is the only way to see that from
outside, short of tracing every line. What it returns is a detail of CPython, so a canary test
checks it. If it stopped showing the error, the clean-up would merely count as running time.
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
        seen = {
            id(each): seen.get(id(each), (each, anyio.current_time()))
            for each in _errors_held_by(work)
        }
        try:
            resume, value = steps.send, (yield request)
        except BaseException as thrown:
            resume, value = steps.throw, thrown


def _errors_held_by(coroutine: object) -> list[BaseException]:
    errors: list[BaseException] = []
    while isinstance(coroutine, types.CoroutineType):
        for held in gc.get_referents(coroutine):
            if isinstance(held, Exception) and held.__traceback__ is not None:
                errors.append(held)
        coroutine = coroutine.cr_await
    return errors
