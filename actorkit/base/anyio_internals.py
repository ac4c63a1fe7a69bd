"""Every private name of anyio that actorkit uses.

pyproject.toml allows only the versions of anyio that tests/core/test_internals.py has passed on.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import ref

import anyio
from anyio._core._eventloop import claim_worker_thread, set_current_async_library, threadlocals
from anyio.lowlevel import EventLoopToken


@contextmanager
def as_worker_thread(
    token: EventLoopToken, scope: anyio.CancelScope | None = None
) -> Iterator[None]:
    """Let a thread that anyio did not start use `anyio.from_thread`, as anyio's own threads can."""
    set_current_async_library(None)
    threadlocals.current_cancel_scope = scope
    with claim_worker_thread(token.backend_class, token.native_token):
        yield


def asyncio_backend() -> Any:
    """The module of the classes that stand behind `anyio.Lock` and the like on asyncio."""
    from anyio._backends import _asyncio

    return _asyncio


def asyncio_cancellation_check() -> Callable[[Any], bool]:
    """Return a function that tells whether an asyncio task's next wait will be cancelled.

    It does the work of `anyio.TaskInfo.has_pending_cancellation`, for any task and much faster.
    """
    state_of = asyncio_backend()._task_states.data.get  # A weak dict's own `get` is slow.

    def is_cancelled(task: Any) -> bool:
        if task._must_cancel or ((awaited := task._fut_waiter) is not None and awaited.cancelled()):
            return True
        scope = None if (state := state_of(ref(task))) is None else state.cancel_scope
        while scope is not None:
            if scope._cancel_called:
                return True
            scope = None if scope._shield else scope._parent_scope
        return False

    return is_cancelled


# The rest is for the simulator on asyncio.


def innermost_cancel_scope(task: asyncio.Task[object] | None) -> anyio.CancelScope | None:
    state = asyncio_backend()._task_states.get(task)
    return None if state is None else state.cancel_scope


def cancellation_of(scope: Any) -> asyncio.CancelledError:
    """Return the error that a cancelled scope recognises as its own, and catches."""
    return asyncio.CancelledError(scope._cancel_reason)


class _OrderedSet(dict[object, None]):
    add = dict.setdefault
    remove = dict.__delitem__

    def discard(self, item: object) -> None:
        self.pop(item, None)


def cancel_in_order_of_entry(scope: Any) -> None:
    """A scope normally cancels its tasks in the order of their addresses, which never repeats."""
    scope._tasks, scope._child_scopes = _OrderedSet(), _OrderedSet()
