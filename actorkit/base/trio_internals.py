"""Every private name of trio that actorkit uses. Importing this module does not import trio.

Every program on trio uses the names above `Runner`. The rest is for the simulator.
The canary test is in tests/core/test_internals.py.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from types import FrameType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trio.abc import Clock
    from trio.lowlevel import Task

RUN_LOOP_MODULE = "trio._core._run"
"""The module of the frames that lie below every task."""


def is_real_clock(clock: Clock) -> bool:
    return type(clock).__name__ == "SystemClock"


def is_cancelled(task: Any) -> bool:
    status = task._cancel_status  # It is None once the task has ended.
    return status is not None and status.effectively_cancelled


class Runner:
    """The state of the `trio.run` that the calling task is in."""

    def __init__(self) -> None:
        from trio._core._run import GLOBAL_RUN_CONTEXT

        self._runner = GLOBAL_RUN_CONTEXT.runner

    def replace_queue(self, queue: Any) -> None:
        """trio appends each woken task to `queue`, and runs `list(queue)` as its next batch."""
        waiting, self._runner.runq = self._runner.runq, queue
        for task in waiting:
            queue.append(task)

    def tasks(self) -> set[Task]:
        return self._runner.tasks

    def is_trios_own(self, task: Task) -> bool:
        runner, nursery = self._runner, task.parent_nursery
        below_init = nursery is None or nursery.parent_task is runner.init_task
        return below_init and task is not runner.main_task and nursery is not runner.system_nursery

    def next_deadline(self) -> float:
        return self._runner.deadlines.next_deadline()

    def expire_deadlines(self, now: float) -> None:
        self._runner.deadlines.expire(now)

    def has_callbacks(self) -> bool:
        """Whether a thread, or the finaliser of an async generator, has scheduled a call."""
        return bool(self._runner.entry_queue.size())

    def someone_awaits_idleness(self) -> bool:
        return bool(self._runner.waiting_for_idle)


def outside_wait(task: Task, awaited_lines: Iterable[tuple[FrameType, int]]) -> str | None:
    """Return what the task is waiting for in the real world, or None."""
    module = getattr(task._abort_func, "__module__", "")
    if task._abort_func is None and task._next_send_fn is None:
        # trio drops the function when a wait refuses a cancellation, as a wait for a thread does.
        # The innermost frame outside trio's core then shows what the task waits for.
        for frame, _ in awaited_lines:
            if not (name := frame.f_globals.get("__name__", "")).startswith("trio._core."):
                module = name
    if module == "trio._threads":
        return "a real thread"
    return "a real socket or process" if module.startswith("trio._core._io_") else None


def will_wake_by_itself(task: Task) -> bool:
    """Whether the task is ready to run, or has a deadline."""
    return task._next_send_fn is not None or task._cancel_status.effective_deadline() < math.inf


def cancel_through_shields(task: Task) -> None:
    task._cancel_status._scope.cancel()
