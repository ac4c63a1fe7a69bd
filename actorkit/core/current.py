"""The system that the running code belongs to, with its clock and its source of randomness."""

from __future__ import annotations

import time
from contextvars import ContextVar
from random import Random
from typing import TYPE_CHECKING

import anyio

from ..base import current_loop

if TYPE_CHECKING:
    from .runtime import Runtime

current_runtime: ContextVar[Runtime | None] = ContextVar("actorkit.current_runtime", default=None)


def system_time() -> float:
    """Seconds since the epoch: virtual ones in a simulation, and real ones outside any loop."""
    try:
        return current_loop().now()
    except anyio.NoEventLoopError:
        return time.time()


def system_random() -> Random:
    """The system's random number generator, which a simulation seeds."""
    runtime = current_runtime.get()
    return Random() if runtime is None else runtime.random
