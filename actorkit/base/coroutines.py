"""Driving a coroutine by hand, to do something around each of its steps."""

from __future__ import annotations

import types
from collections.abc import Awaitable, Callable, Generator, Iterator
from typing import Any, TypeVar

T = TypeVar("T")

RunStep = Callable[[Callable[[Any], object], Any], object]
"""Calls its first argument with its second, which runs the coroutine until it next suspends."""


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
            value = None  # An exception that is kept here would be part of a reference cycle.
        try:
            resume, value = steps.send, (yield request)
        except BaseException as thrown:
            resume, value = steps.throw, thrown


def awaiting_frames(coroutine: object) -> Iterator[types.FrameType]:
    """The frames of a suspended coroutine and of those that it awaits, outermost first."""
    while True:
        if isinstance(coroutine, types.CoroutineType) and coroutine.cr_frame is not None:
            yield coroutine.cr_frame
            coroutine = coroutine.cr_await
        elif isinstance(coroutine, types.GeneratorType) and coroutine.gi_frame is not None:
            coroutine = coroutine.gi_frame.f_locals.get("coroutine")  # That of a driver.
        else:
            return
