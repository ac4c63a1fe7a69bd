"""Replaces trio's run queue and clock, to run one chosen task at each step, in virtual time."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterable, Iterator
from contextlib import nullcontext
from contextvars import Context
from operator import attrgetter
from typing import Any, cast

import trio
from trio.lowlevel import Task

from ..base import NativeTask
from ..base.trio_internals import (
    Runner,
    cancel_through_shields,
    is_cancelled,
    outside_wait,
    will_wake_by_itself,
)
from ..waitgraph import lines_awaited_by
from .causes import task_cause
from .scheduler import MAX_STEPS_PASSED_OVER, CannotUnwind, Scheduler
from .strategies import Runnable
from .trio_scopes import ScopeTracker

_by_wake_order = attrgetter("woke_at_step", "key")


class TrioScheduler(Scheduler, trio.abc.Clock):
    def run(self, main: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self._ready: list[Runnable] = []
        self._trio_tasks: list[Task] = []
        self._waiting_for_real_world: set[Task] = set()
        self._scopes = ScopeTracker(self.clock) if self._observer.keeps_timeline() else None
        try:
            with self._scopes.installed() if self._scopes else nullcontext():
                trio.run(self._run_main, main, clock=self)
        except trio.TrioInternalError as error:
            if isinstance(error.__cause__, CannotUnwind):
                raise error.__cause__ from None
            raise

    async def _run_main(self, main: Callable[[], Awaitable[None]]) -> None:
        self._runner = Runner()
        task = trio.lowlevel.current_task()
        task.name = "scenario"
        self._last = self.known[task] = Runnable(task, ())
        self._unreported: Task | None = task
        self._runner.replace_queue(self)
        with trio.CancelScope():  # `_unwind` cancels this scope to end a run that is stuck.
            await main()

    async def wait_for_outside_work(self) -> None:
        await trio.lowlevel.checkpoint()

    def live_tasks(self) -> Collection[NativeTask]:
        return self.known.keys() & self._runner.tasks()

    def coroutine_of(self, task: NativeTask) -> object:
        return cast(Task, task).coro

    def context_of(self, task: NativeTask) -> Context:
        return cast(Task, task).context

    def may_wake_by_itself(self, task: NativeTask) -> bool:
        tasks = [cast(Task, task)]
        for each in tasks:
            if will_wake_by_itself(each) or outside_wait(each, lines_awaited_by(each.coro)):
                return True
            tasks += [child for nursery in each.child_nurseries for child in nursery.child_tasks]
        return False

    def cancel_killed_work(self) -> None:
        """On trio, every task and timer is in a cancel scope."""

    def _next_deadline(self) -> float:
        return self._runner.next_deadline()

    def _cancel_through_shields(self, tasks: Iterable[NativeTask]) -> None:
        for task in tasks:
            cancel_through_shields(cast(Task, task))

    # The methods that trio calls on its run queue.

    def append(self, task: Task) -> None:
        runnable = self.known.get(task)
        if runnable is None:
            if self._runner.is_trios_own(task):
                self._trio_tasks.append(task)
                return
            runnable = self.known[task] = Runnable(task, self._next_child_key())
        elif self._scopes is not None:
            self._report_cause(task, self._scopes)
        runnable.woke_at_step = len(self.order)
        self._ready.append(runnable)
        self._waiting_for_real_world.discard(task)

    def __len__(self) -> int:
        return len(self._ready) + len(self._trio_tasks)

    def __iter__(self) -> Iterator[Task]:
        self._report_last_step()
        if self._trio_tasks:
            return iter((self._trio_tasks.pop(),))
        if not self._ready:
            return iter(())
        if self._must_unwind():
            self._unwind(idle=False)
            chosen = self._ready[0]
        else:
            self._observer.between_steps()
            chosen = self._choose_task()
            self.order.append(chosen.key)
        self._ready.remove(chosen)
        chosen.steps, chosen.passed_over = chosen.steps + 1, 0
        task = cast(Task, chosen.task)
        self._last, self._unreported, self._idle_since = chosen, task, None
        return iter((task,))

    def clear(self) -> None:
        """trio calls this after it takes a batch. The other tasks must stay ready."""

    # The methods that trio calls on its clock.

    def start_clock(self) -> None:
        pass

    def current_time(self) -> float:
        return self.clock.now

    def deadline_to_sleep_time(self, deadline: float) -> float:
        """trio calls this when no task is ready. It is where virtual time advances."""
        self._report_last_step()
        if self._runner.someone_awaits_idleness():
            return math.inf
        if deadline <= self.clock.now:
            return 0
        if self._runner.has_callbacks() or (
            self._waiting_for_real_world and self._should_wait_in_real_time(deadline)
        ):
            return 0.001
        if not self._unwinding:
            self._observer.between_steps()
        if self._ready:
            return 0
        if deadline == math.inf or self._unwinding:
            self._unwind(idle=True)
        else:
            self._sleep_until(deadline)
        return 0

    def _choose_task(self) -> Runnable:
        ready = self._ready
        while True:
            # trio wakes the tasks of a set in an order that varies between processes.
            ready.sort(key=_by_wake_order)
            if len(self.order) - ready[0].woke_at_step > MAX_STEPS_PASSED_OVER:
                return ready[0]
            default = self._last if self._last in ready else ready[0]
            may_jump = self._may_jump()
            if len(ready) == 1 and not may_jump:
                return default
            if (chosen := self._choose(ready, default, may_jump)) is None:
                self._runner.expire_deadlines(self.clock.now)
                continue
            if chosen is not default:
                self._observer.forced("{} runs before {}", chosen.task, default.task)
            return chosen

    def _report_cause(self, task: Task, scopes: ScopeTracker) -> None:
        running, cause = self._unreported, None
        if running is not None and running is not task:
            cause = task_cause(running, running.coro)
        if is_cancelled(task):
            if (cause := scopes.cause_of_cancellation(task, otherwise=cause)) is not None:
                self._observer.cancelled(task, cause)
        elif cause is not None:
            self._observer.woken(task, cause)

    def _report_last_step(self) -> None:
        task, self._unreported = self._unreported, None
        if task is None or self._unwinding:
            return
        self._observer.stepped(task)
        if (what := outside_wait(task, lines_awaited_by(task.coro))) is not None:
            self._waiting_for_real_world.add(task)
            self._observer.waited_for_real_world(what, task)
