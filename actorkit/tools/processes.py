"""A tool in a worker process, which is killed at a timeout or a cancellation."""

from __future__ import annotations

import importlib
import inspect
import math
import signal
import sys
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

import anyio

from .attempt import Attempt, holding
from .semaphore import lent_by_name, lent_values


class ProcessAttempt(Attempt):
    async def run(self, body: Callable[[], Any]) -> Any:
        # A worker knows the main script as __mp_main__. Importing this gives it that name here
        # too, which results of the script's own classes need.
        import multiprocessing  # noqa: F401

        assert isinstance(body, partial)
        # The place in the pool is taken like a guard, so that queueing for it is not timed.
        async with holding([*self.guards, anyio.to_process.current_default_process_limiter()]):
            address = (body.func.__module__, body.func.__qualname__)
            if self.timeout < math.inf:
                await _in_worker(partial(_load, *address))  # Nor is starting a worker.
            call = partial(_call, *address, lent_values(), body.args, body.keywords)
            return await self._in_time(partial(_in_worker, call))


async def _in_worker(call: Callable[[], Any]) -> Any:
    return await anyio.to_process.run_sync(call, cancellable=True, limiter=anyio.CapacityLimiter(1))


def check_importable(function: Callable[..., Any], name: str) -> None:
    if not inspect.isfunction(function) or "." in function.__qualname__ or "<" in name:
        raise TypeError(
            f"the tool {name} runs in a process, which must import it: define it with `def` at"
            " the top level of a module"
        )


def _load(module: str, name: str) -> None:
    # Ctrl-C reaches the whole process group, but it is the parent that decides what ends when.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    getattr(importlib.import_module(module), name)


def _call(
    module: str, name: str, lent: dict[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    _load(module, name)
    lent_by_name.set(lent)
    found = getattr(sys.modules[module], name)
    try:
        return getattr(found, "_tool_function", found)(*args, **kwargs)
    except Exception as error:
        frames = traceback.format_tb(error.__traceback__)[1:]
        error.add_note("In the worker process:\n" + "".join(frames).rstrip())
        raise
