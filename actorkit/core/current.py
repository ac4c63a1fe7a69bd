"""What the running code can ask about its system and its turn, without holding either."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable
from random import Random
from typing import TypeVar

import anyio

from ..base import current_loop
from ..codec import Json
from .committer import EffectLog
from .interceptor import Effect, Interceptor
from .runtime import current_runtime
from .turn_loop import current_turn_loop

T = TypeVar("T")


def system_time() -> float:
    """Seconds since the epoch. They are virtual in a simulation, and real outside an event loop."""
    try:
        return current_loop().now()
    except anyio.NoEventLoopError:
        return time.time()


def system_random() -> Random:
    """The system's random number generator, which a simulation seeds."""
    runtime = current_runtime.get()
    return Random() if runtime is None else runtime.random


def current_effect_log() -> EffectLog | None:
    turn_loop = current_turn_loop()
    return None if turn_loop is None else turn_loop.committer.effect_log


def current_interceptor() -> Interceptor | None:
    runtime = current_runtime.get()
    return None if runtime is None else runtime.interceptor


def is_recorded() -> bool:
    """Whether the caller is in a turn whose sends must pass an interceptor or an effect log."""
    turn_loop = current_turn_loop()
    return turn_loop is not None and turn_loop.is_recorded()


def intercept(effect: Effect, work: Callable[[], Awaitable[T]]) -> Awaitable[T]:
    """Perform an effect through the system's interceptor, if it has one."""
    interceptor = current_interceptor()
    return work() if interceptor is None else interceptor.effect(effect, work)


def noted(name: str, value: T) -> T:
    """Return the JSON value, or what an earlier run of this turn got here, as in a replay."""
    if (log := current_effect_log()) is not None:
        value = log.note(name, value)
    interceptor = current_interceptor()
    return value if interceptor is None else interceptor.note(name, value)


def annotate(**facts: Json) -> None:
    if (interceptor := current_interceptor()) is not None:
        interceptor.annotate(facts)
