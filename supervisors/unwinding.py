"""Telling a task's slow clean-up from its work, so that the clean-up cannot hide a crash loop.

An error reaches the supervisor only after the `finally` and `__aexit__` blocks on its way. While
those await, their coroutines hold it, and the garbage collector can show it.
"""

import gc
import types
from collections.abc import Awaitable, Generator
from typing import Any

import anyio

from .life import Life


@types.coroutine
def noting_when_it_failed(work: Awaitable[object], life: Life) -> Generator[Any, Any, None]:
    """Await `work`. If it fails, set `life.ran_until` to when its error was first seen."""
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
            life.ran_until = min([life.ran_until, *times])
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
