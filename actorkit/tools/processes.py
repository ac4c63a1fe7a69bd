"""A tool in a worker process, which is killed at a timeout or a cancellation."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import anyio

from . import worker
from .attempt import Attempt, holding
from .idempotency import idempotency_key
from .semaphore import lent_values


class ProcessAttempt(Attempt):
    async def run(self, body: Callable[[], Any]) -> Any:
        # A worker knows the main script as __mp_main__. Importing this gives it that name here
        # too, which results of the script's own classes need.
        import multiprocessing  # noqa: F401

        assert isinstance(body, partial)
        # The place in the pool is taken like a guard, so that queueing for it is not timed.
        limiter = anyio.to_process.current_default_process_limiter()
        async with holding([*self.guards, limiter]):
            address = (body.func.__module__, body.func.__qualname__)
            if self.timeout < math.inf or self.entrance.passes:
                await _in_worker(partial(worker.load, *address))  # Nor is starting a worker.
            context = (lent_values(), idempotency_key())
            call = partial(worker.call, *address, *context, body.args, body.keywords)
            async with self.entrance:
                return await self._in_time(partial(_in_worker, call))


async def _in_worker(call: Callable[[], Any]) -> Any:
    return await anyio.to_process.run_sync(call, cancellable=True, limiter=anyio.CapacityLimiter(1))


def check_importable(function: Callable[..., Any], name: str) -> None:
    if not inspect.isfunction(function) or "." in function.__qualname__ or "<" in name:
        raise TypeError(
            f"the tool {name} runs in a process, which must import it: define it with `def` at"
            " the top level of a module"
        )
