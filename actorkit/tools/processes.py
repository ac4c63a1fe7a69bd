"""Runs a tool in a worker process, which is killed on a timeout or a cancellation."""

from __future__ import annotations

import importlib
import inspect
import math
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import anyio

from ..core import leave_sigterm_to_parent
from .attempt import Attempt, T, enter_all
from .call_context import CallKey, current_key, idempotency_key
from .exits import raise_exit_as_error
from .semaphore import lent_by_name, lent_values


class ProcessAttempt(Attempt[T]):
    async def run(self, body: Callable[[], T]) -> T:
        # In a worker, the main script is named __mp_main__. This import registers the same name
        # here, so that results whose classes are defined in the script can be unpickled.
        import multiprocessing  # noqa: F401

        assert isinstance(body, partial)
        # The limiter is entered like a guard, so waiting for a worker does not use up the timeout.
        limiter = anyio.to_process.current_default_process_limiter()
        async with enter_all([*self.guards, limiter]):
            address = (body.func.__module__, body.func.__qualname__)
            if self.timeout < math.inf or self.admission.permits:
                # Start the worker first, before the timeout runs and the permits are checked.
                await _in_worker(partial(_load_tool, *address))
            context = (lent_values(), idempotency_key())
            call = partial(_call_tool, *address, *context, body.args, body.keywords)
            async with self.admission:
                return await self._run_with_timeout(partial(_in_worker, call))


async def _in_worker(call: Callable[[], T]) -> T:
    return await anyio.to_process.run_sync(call, cancellable=True, limiter=anyio.CapacityLimiter(1))


def check_importable(function: Callable[..., object], name: str) -> None:
    if not inspect.isfunction(function) or "." in function.__qualname__ or "<" in name:
        raise TypeError(
            f"the tool {name} runs in a process, which must import it: define it with `def` at"
            " the top level of a module"
        )


# Everything below runs inside the worker process.


def _load_tool(module: str, name: str) -> None:
    # Ctrl-C and systemd signal the whole process group, but only the parent may stop a worker.
    signal.signal(signal.SIGINT, lambda number, frame: None)
    leave_sigterm_to_parent()
    getattr(importlib.import_module(module), name)


def _call_tool(
    module: str,
    name: str,
    lent: dict[str, object],
    key: str,
    args: tuple[object, ...],
    kwargs: dict[str, object],
) -> Any:
    _load_tool(module, name)
    lent_by_name.set(lent)
    current_key.set(CallKey(key))
    found = getattr(sys.modules[module], name)
    try:
        with _hide_parent_pipes():
            try:
                return getattr(found, "_tool_function", found)(*args, **kwargs)
            except (SystemExit, BaseExceptionGroup) as error:
                raise_exit_as_error(name, error)
    except Exception as error:
        frames = traceback.format_tb(error.__traceback__)[1:]
        error.add_note("In the worker process:\n" + "".join(frames).rstrip())
        try:
            pickle.loads(pickle.dumps(error))
        except Exception:
            raise _UnpicklableError(error) from None
        raise


@contextmanager
def _hide_parent_pipes() -> Iterator[None]:
    """anyio talks to the worker over stdin and stdout, so a subprocess must not inherit them."""
    saved = [os.dup(0), os.dup(1)]
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    try:
        yield
    finally:
        for number, pipe in enumerate(saved):
            os.dup2(pipe, number)
            os.close(pipe)


class _UnpicklableError(Exception):
    """Wraps an error whose `__init__` does not accept its own `args`, which breaks pickle.

    The wrapper is unpickled as the original error, without a call of `__init__`.
    """

    def __reduce__(self) -> tuple[object, ...]:
        (error,) = self.args
        return _rebuild, (type(error), error.args), vars(error)


def _rebuild(kind: type[Exception], args: tuple[object, ...]) -> Exception:
    error = kind.__new__(kind)
    error.args = args
    return error
