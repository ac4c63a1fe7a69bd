"""What the schedulers for trio and asyncio share: virtual time, and the record of a schedule."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterable, Sequence
from contextvars import Context
from time import monotonic as real_time
from typing import Any, Protocol

from ..base import NativeTask
from .causes import Cause
from .clock import VirtualClock
from .strategies import DecisionPoint, Runnable, Strategy, TaskKey

# A ready task waits at most this many steps. Otherwise a loop that polls for the task's result
# would look like a livelock.
MAX_STEPS_PASSED_OVER = 200
# An idle run waits at most this many real seconds for a real thread, socket or process.
MAX_REAL_WAIT = 10.0
_STEPS_TO_UNWIND = 20_000


class SchedulerObserver(Protocol):
    def has_faults(self) -> bool: ...
    def between_steps(self) -> None: ...
    def stepped(self, task: NativeTask) -> None: ...
    def keeps_timeline(self) -> bool:
        """`cancelled` and `woken` are called only if this is true."""

    def cancelled(self, task: NativeTask, cause: Cause) -> None: ...
    def woken(self, task: NativeTask, cause: Cause) -> None: ...
    def forced(self, text: str, *tasks: NativeTask) -> None:
        """Report a departure from the default order. `text` has a `{}` for each task's name."""

    def waited_for_real_world(self, what: str, *tasks: NativeTask) -> None:
        """The first of the tasks that is running the user's code is named as the cause."""

    def unnoticed(self, where: str, error: BaseException, step: int | None = None) -> None:
        """`step` is the step at which the error was raised, if that is not the present step."""

    def stuck(self, idle: bool) -> None: ...


class CannotUnwind(Exception):
    """The tasks of a stuck run did not end, although they were cancelled again and again."""


class Scheduler(ABC):
    def __init__(
        self,
        strategy: Strategy,
        observer: SchedulerObserver,
        clock: VirtualClock,
        jumps: float,
        steps: int,
    ) -> None:
        self.clock = clock
        self.slept = 0.0
        """The seconds that have passed while every task was waiting."""
        self.order: list[TaskKey] = []
        """The task of each step so far."""
        self.departures: dict[DecisionPoint, TaskKey | None] = {}
        self.known: dict[NativeTask, Runnable] = {}
        self._strategy, self._observer = strategy, observer
        self._jump_budget, self._step_limit = jumps, steps
        self._last: Runnable
        self._idle_since: float | None = None
        self._unwinding = 0

    @abstractmethod
    def run(self, main: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Run `main` in a new event loop. Raise its error, or `CannotUnwind`."""

    @abstractmethod
    def wait_for_outside_work(self) -> Awaitable[None]:
        """Let other tasks run for as long as the strategy chooses."""

    @abstractmethod
    def live_tasks(self) -> Collection[NativeTask]:
        """Return the scenario's tasks that have not ended. All of them are in `known`."""

    @abstractmethod
    def coroutine_of(self, task: NativeTask) -> object: ...

    @abstractmethod
    def context_of(self, task: NativeTask) -> Context: ...

    @abstractmethod
    def may_wake_by_itself(self, task: NativeTask) -> bool:
        """Whether the task or a descendant is ready, has a timer, or waits for outside work."""

    @abstractmethod
    def cancel_killed_work(self) -> None:
        """Cancel the tasks and timers of a killed program that are in no cancel scope."""

    @abstractmethod
    def _next_deadline(self) -> float: ...

    @abstractmethod
    def _cancel_through_shields(self, tasks: Iterable[NativeTask]) -> None: ...

    def _next_child_key(self) -> TaskKey:
        """The task that ran last counts as the parent."""
        self._last.children += 1
        return (*self._last.key, self._last.children - 1)

    def _may_jump(self) -> bool:
        budget = self._jump_budget
        return budget > 0 and self._next_deadline() - self.clock.now <= budget

    def _choose(
        self, choices: Sequence[Runnable], default: Runnable, may_jump: bool
    ) -> Runnable | None:
        """Ask the strategy, and record a departure. None means that the clock has jumped."""
        chosen = self._strategy.choose(choices, default, may_jump)
        if chosen is not default:
            self.departures[default.decision_point()] = None if chosen is None else chosen.key
            default.passed_over += 1
        if chosen is None:
            deadline = max(self._next_deadline(), self.clock.now)
            self._jump_budget -= (seconds := deadline - self.clock.now)
            self.clock.move_to(deadline)
            self._observer.forced(f"the clock jumps {round(seconds, 6):g} s before any task runs")
        return chosen

    def _sleep_until(self, deadline: float) -> None:
        self.slept += deadline - self.clock.now
        self.clock.move_to(deadline)

    def _should_wait_in_real_time(self, deadline: float) -> bool:
        """Whether to go on waiting for the real world, instead of moving the virtual clock."""
        self._idle_since = self._idle_since or real_time()
        return real_time() - self._idle_since < min(deadline - self.clock.now, MAX_REAL_WAIT)

    def last_step_before_repetition(self) -> int:
        """The last step of any task that took no step in the second half of the run."""
        half = len(self.order) // 2
        repeating = set(self.order[half:])
        return next(
            (it + 1 for it in reversed(range(half)) if self.order[it] not in repeating), half
        )

    def _must_unwind(self) -> bool:
        return self._unwinding > 0 or len(self.order) >= self._step_limit

    def _unwind(self, idle: bool) -> None:
        """End a run that will not end by itself, so that its tasks leave nothing behind."""
        if not self._unwinding:
            self._observer.stuck(idle)
        if idle or self._unwinding % 100 == 0:
            self._cancel_through_shields(self.live_tasks())
        self._unwinding += 1
        if self._unwinding > _STEPS_TO_UNWIND:
            raise CannotUnwind
