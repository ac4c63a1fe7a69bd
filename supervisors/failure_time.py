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
from collections.abc import Awaitable, Callable
from typing import TypeVar

import anyio

from .incarnation import Incarnation
from .utils import run_each_step_with

T = TypeVar("T")


def track_failure_time(work: Awaitable[T], incarnation: Incarnation) -> Awaitable[T]:
    """Await `work`. If it fails, set `work_ended_at` to when its error was first seen."""
    seen: dict[int, tuple[BaseException, float]] = {}

    def run_step(resume: Callable[[object], object], value: object) -> object:
        nonlocal seen
        try:
            request = resume(value)
        except BaseException as error:
            if not isinstance(error, StopIteration):
                causes = (error, error.__context__, *getattr(error, "exceptions", ()))
                times = [seen[id(cause)][1] for cause in causes if id(cause) in seen]
                incarnation.work_ended_at = min([incarnation.work_ended_at, *times])
            raise
        now = anyio.current_time()
        seen = {id(each): seen.get(id(each), (each, now)) for each in _errors_held_by(work)}
        return request

    return run_each_step_with(run_step, work)


def _errors_held_by(coroutine: object) -> list[BaseException]:
    errors: list[BaseException] = []
    while isinstance(coroutine, types.CoroutineType):
        for held in gc.get_referents(coroutine):
            if isinstance(held, Exception) and held.__traceback__ is not None:
                errors.append(held)
        coroutine = coroutine.cr_await
    return errors
