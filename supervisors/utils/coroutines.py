"""Runs a coroutine step by step, and inspects the frames of a suspended coroutine."""

from __future__ import annotations

import types
from collections.abc import Awaitable, Callable, Generator, Iterator
from typing import Any, TypeVar

T = TypeVar("T")

RunStep = Callable[[Callable[[Any], object], Any], object]
"""A function `(resume, value)` that calls `resume(value)`, which runs one step of the coroutine."""


@types.coroutine
def run_each_step_with(run_step: RunStep, coroutine: Awaitable[T]) -> Generator[object, object, T]:
    steps = coroutine.__await__()
    resume: Callable[[Any], object] = steps.send
    value: object = None
    while True:
        try:
            request = run_step(resume, value)
        except StopIteration as stop:
            result: T = stop.value
            return result
        finally:
            value = None  # Keeping an exception here would create a reference cycle.
        try:
            resume, value = steps.send, (yield request)
        except BaseException as thrown:
            resume, value = steps.throw, thrown


def awaiting_frames(coroutine: object) -> Iterator[types.FrameType]:
    """Yield the frames of a suspended coroutine and the coroutines it awaits, outermost first."""
    while True:
        if isinstance(coroutine, types.CoroutineType) and coroutine.cr_frame is not None:
            yield coroutine.cr_frame
            coroutine = coroutine.cr_await
        elif isinstance(coroutine, types.GeneratorType) and coroutine.gi_frame is not None:
            # `run_each_step_with` keeps the coroutine that it runs in this local variable.
            coroutine = coroutine.gi_frame.f_locals.get("coroutine")
        else:
            return
