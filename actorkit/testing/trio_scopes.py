"""Follows trio's cancel scopes, so that a timeline can say which of them has cancelled a task."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import trio
from trio.lowlevel import Task

from .causes import Cause, task_cause, timer_cause
from .clock import VirtualClock

# These functions of trio cancel themselves in order to wake up.
_SLEEPS = ("sleep_until", "checkpoint")


class _Entered(NamedTuple):
    scope: trio.CancelScope
    expiry: Cause | None
    """The cause if the deadline passes, or None if the scope belongs to a sleep."""
    is_of_nursery: bool


class ScopeTracker:
    def __init__(self, clock: VirtualClock) -> None:
        self._clock = clock
        self._entered = defaultdict[Task | None, list[_Entered]](list)
        self._cancelled: dict[trio.CancelScope, Cause | None] = {}

    @contextmanager
    def installed(self) -> Iterator[None]:
        cls = trio.CancelScope
        enter, leave, cancel = cls.__enter__, cls.__exit__, cls.cancel

        def tracked_enter(scope: trio.CancelScope) -> trio.CancelScope:
            caller, task = sys._getframe(1), trio.lowlevel.current_task()
            is_trios = caller.f_globals.get("__name__", "").startswith("trio.")
            function = caller.f_code.co_name if is_trios else ""
            expiry = timer_cause("a timeout", task_cause(task, task.coro))
            entered = _Entered(
                scope, None if function in _SLEEPS else expiry, function == "__aenter__"
            )
            self._entered[task] = [*self._open_in(task), entered]
            return enter(scope)

        def tracked_exit(scope: trio.CancelScope, *error: Any) -> bool | None:
            entered = self._entered[_running_task()]
            entered[:] = [each for each in entered if each.scope is not scope]
            return leave(scope, *error)

        def tracked_cancel(scope: trio.CancelScope, *args: Any, **kwargs: Any) -> None:
            task = _running_task()  # It is None when the simulator injects a fault.
            self._cancelled.setdefault(scope, task and task_cause(task, task.coro))
            cancel(scope, *args, **kwargs)

        with patch.multiple(
            cls, __enter__=tracked_enter, __exit__=tracked_exit, cancel=tracked_cancel
        ):
            yield

    def cause_of_cancellation(self, task: Task, otherwise: Cause | None) -> Cause | None:
        """Return the cause of the outermost cancelled scope, which is the scope that catches."""
        cause = otherwise
        for scope, expiry, _ in self._around(task):
            if scope in self._cancelled:
                cause = self._cancelled[scope]
            elif scope.deadline <= self._clock.now:
                cause = expiry
            if scope.shield:
                break
        return cause

    def _open_in(self, task: Task) -> list[_Entered]:
        # A nursery closes its scope without calling `__exit__`.
        nurseries = [each.cancel_scope for each in task.child_nurseries]
        return [it for it in self._entered[task] if not it.is_of_nursery or it.scope in nurseries]

    def _around(self, task: Task) -> Iterator[_Entered]:
        """Yield the scopes that enclose the task, innermost first."""
        yield from reversed(self._open_in(task))
        while (nursery := task.parent_nursery) is not None:
            task, is_outside = nursery.parent_task, False
            for entered in reversed(self._open_in(task)):
                if is_outside := is_outside or entered.scope is nursery.cancel_scope:
                    yield entered


def _running_task() -> Task | None:
    try:
        return trio.lowlevel.current_task()
    except RuntimeError:
        return None
