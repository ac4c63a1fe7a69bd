"""Replaces trio's run queue and clock, to run one chosen task at each step, in virtual time."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from operator import attrgetter
from typing import Protocol

import trio
from trio.lowlevel import Task

from ..base.trio_internals import Runner, cancel_through_shields, outside_wait
from .strategies import DecisionPoint, Runnable, Strategy, TaskKey

# A ready task waits at most this many steps. Otherwise a loop that polls for the task's result
# would look like a livelock.
_MAX_STEPS_PASSED_OVER = 200
# An idle run waits at most this many real seconds for a real thread, socket or process.
_MAX_REAL_WAIT = 10.0
_STEPS_TO_UNWIND = 20_000
_by_wake_order = attrgetter("woke_at_step", "key")


class SchedulerObserver(Protocol):
    def between_steps(self) -> None: ...
    def stepped(self, task: Task) -> None: ...
    def jumped(self, seconds: float) -> None: ...
    def waited_for_real_world(self, task: Task, what: str) -> None: ...
    def stuck(self, idle: bool) -> None: ...


class CannotUnwind(Exception):
    pass


class Scheduler(trio.abc.Clock):
    runner: Runner

    def __init__(
        self, strategy: Strategy, observer: SchedulerObserver, jumps: float, steps: int
    ) -> None:
        self.now = 0.0
        self.order: list[TaskKey] = []
        """The task of each step so far."""
        self.departures: dict[DecisionPoint, TaskKey | None] = {}
        self.known: dict[Task, Runnable] = {}
        self._strategy, self._observer = strategy, observer
        self._jump_budget, self._step_limit = jumps, steps
        self._ready: list[Runnable] = []
        self._trio_tasks: list[Task] = []
        self._last: Runnable | None = None
        self._unreported: Task | None = None
        self._waiting_for_real_world: set[Task] = set()
        self._idle_since: float | None = None
        self._unwinding = 0

    def install(self) -> None:
        """Replace trio's run queue. Call this at the very start of the main task."""
        self.runner = Runner()
        task = trio.lowlevel.current_task()
        self._last = self.known[task] = Runnable(task, ())
        self._unreported = task
        self.runner.replace_queue(self)

    # The methods that trio calls on its run queue.

    def append(self, task: Task) -> None:
        runnable = self.known.get(task)
        if runnable is None:
            if self.runner.is_trios_own(task):
                self._trio_tasks.append(task)
                return
            assert self._last is not None
            runnable = self.known[task] = Runnable(task, (*self._last.key, self._last.children))
            self._last.children += 1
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
        if self._unwinding or len(self.order) >= self._step_limit:
            self._unwind(idle=False)
            chosen = self._ready[0]
        else:
            self._observer.between_steps()
            chosen = self._choose()
            self.order.append(chosen.key)
        self._ready.remove(chosen)
        chosen.steps, chosen.passed_over = chosen.steps + 1, 0
        self._last, self._unreported, self._idle_since = chosen, chosen.task, None
        return iter((chosen.task,))

    def clear(self) -> None:
        """trio calls this after it takes a batch. The other tasks must stay ready."""

    # The methods that trio calls on its clock.

    def start_clock(self) -> None:
        pass

    def current_time(self) -> float:
        return self.now

    def deadline_to_sleep_time(self, deadline: float) -> float:
        """trio calls this when no task is ready. It is where virtual time advances."""
        self._report_last_step()
        if self.runner.someone_awaits_idleness():
            return math.inf
        if deadline <= self.now:
            return 0
        if self.runner.has_callbacks() or self._awaits_the_real_world(deadline):
            return 0.001
        if not self._unwinding:
            self._observer.between_steps()
        if self._ready:
            return 0
        if deadline == math.inf or self._unwinding:
            self._unwind(idle=True)
        else:
            self.now = deadline
        return 0

    def _choose(self) -> Runnable:
        ready = self._ready
        while True:
            # trio wakes the tasks of a set in an order that varies between processes.
            ready.sort(key=_by_wake_order)
            if len(self.order) - ready[0].woke_at_step > _MAX_STEPS_PASSED_OVER:
                return ready[0]
            default = self._last if self._last is not None and self._last in ready else ready[0]
            deadline = self.runner.next_deadline()
            may_jump = deadline - self.now <= self._jump_budget and self._jump_budget > 0
            if len(ready) == 1 and not may_jump:
                return default
            chosen = self._strategy.choose(ready, default, may_jump)
            if chosen is not default:
                self.departures[default.decision_point()] = None if chosen is None else chosen.key
                default.passed_over += 1
            if chosen is not None:
                return chosen
            self._jump_to(max(deadline, self.now))

    def _jump_to(self, deadline: float) -> None:
        seconds, self.now = deadline - self.now, deadline
        self._jump_budget -= seconds
        self._observer.jumped(seconds)
        self.runner.expire_deadlines(deadline)

    def _report_last_step(self) -> None:
        task, self._unreported = self._unreported, None
        if task is None or self._unwinding:
            return
        self._observer.stepped(task)
        if (what := outside_wait(task)) is not None:
            self._waiting_for_real_world.add(task)
            self._observer.waited_for_real_world(task, what)

    def _awaits_the_real_world(self, deadline: float) -> bool:
        if not self._waiting_for_real_world:
            return False
        self._idle_since = self._idle_since or time.monotonic()
        return time.monotonic() - self._idle_since < min(deadline - self.now, _MAX_REAL_WAIT)

    def _unwind(self, idle: bool) -> None:
        """End a run that will not end by itself, so that its tasks leave nothing behind."""
        if not self._unwinding:
            self._observer.stuck(idle)
        if idle or self._unwinding % 100 == 0:
            for task in self.runner.tasks() & self.known.keys():
                cancel_through_shields(task)
        self._unwinding += 1
        if self._unwinding > _STEPS_TO_UNWIND:
            raise CannotUnwind
