"""One run of a scenario, and the checks that every run must pass."""

from __future__ import annotations

import inspect
import math
import random
import traceback
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import attrs
import trio
from trio.lowlevel import Task

from supervisors.errors import lone_error

from ..core.asking import Asking
from ..core.errors import Deadlock
from ..core.events import Event, summary
from ..core.loop import current_loop
from ..core.runtime import Runtime
from .faults import Faults
from .scheduler import CannotUnwind, Scheduler
from .simulation import Simulation
from .strategies import Departures, Scripted, Strategy, strategy_for
from .timeline import Cast, Timeline, is_users, line_of, table

Scenario = Callable[[Simulation], Awaitable[object]]

_MOST_ROWS = 20


@attrs.frozen
class Plan:
    """All that decides a run."""

    scenario: Scenario
    jumps: float
    steps: int
    schedule: int
    """Seeds the strategy, and every other source of chance."""
    point: int
    """Where to strike; 0 is nowhere."""
    departures: Departures | None = None
    """Replaces the strategy."""


@attrs.frozen
class Problem:
    kind: str
    text: str
    error: BaseException | None = None


class Run:
    """It is both the scheduler's `Watcher` and the core's `Simulator`."""

    def __init__(
        self, plan: Plan, *, with_timeline: bool = False, strategy: Strategy | None = None
    ) -> None:
        self.plan = plan
        self.problem: Problem | None = None
        self.timeline = Timeline() if with_timeline else None
        self.faults = Faults(plan.point, self._note)
        self.stubs: dict[object, Callable[..., Any]] = {}
        self.leak_checks: list[Callable[[], list[str]]] = []
        self.outside: dict[str, None] = {}
        """How it touched the real world."""
        departures = plan.departures
        if strategy is None:
            strategy = strategy_for(plan.schedule) if departures is None else Scripted(departures)
        self.scheduler = Scheduler(strategy, self, plan.jumps, plan.steps)
        self._cast = Cast()
        self._systems: list[Runtime] = []
        self._dice = random.Random(f"scenario {plan.schedule}")

    def go(self) -> Run:
        random.seed(self.plan.schedule)
        try:
            trio.run(self._main, clock=self.scheduler)
        except trio.TrioInternalError as error:
            if not isinstance(error.__cause__, CannotUnwind):
                raise
        except BaseException as error:
            self._raised(lone_error(error))
        self._check_the_remains()
        return self

    async def _main(self) -> None:
        trio.lowlevel.current_task().name = "scenario"
        self.scheduler.take_over()
        current_loop().simulator = self
        with trio.CancelScope():  # For a run that has to be unwound.
            work = self.plan.scenario(Simulation(self.faults, self.stubs, self._dice))
            if not inspect.isawaitable(work):
                raise TypeError("a scenario is an async function: write `async def`")
            await work

    def _fail(self, kind: str, text: str, error: BaseException | None = None) -> None:
        self.problem = self.problem or Problem(kind, text, error)

    def _raised(self, error: BaseException) -> None:
        if isinstance(error, KeyboardInterrupt) or type(error).__name__ in ("Skipped", "XFailed"):
            raise error
        self._fail(type(error).__name__, _described(error), error)

    def _check_the_remains(self) -> None:
        for letter in (letter for system in self._systems for letter in system.dead_letters):
            # Nobody is there to hear of these, and no program means to carry on after them.
            if isinstance(error := lone_error(letter.error), Deadlock | AssertionError):
                where = f"In {letter.path}.{letter.handler}, which was told"
                self._fail(type(error).__name__, f"{where}: {_described(error)}", error)
        if leaks := [leak for check in self.leak_checks for leak in check()]:
            self._fail("leak", "A leaked slot:\n" + "\n".join(f"  {leak}" for leak in leaks))

    def _note(self, text: str) -> None:
        if self.timeline is not None and self.problem is None:
            self.timeline.add(self.scheduler.now, ("***", text, ""))

    def _note_event(self, event: Event) -> None:
        if self.timeline is not None and self.problem is None:
            self.timeline.add_event(self.scheduler.now, event)

    def _who_waits(self) -> str:
        known = self.scheduler.known
        tasks = sorted(
            self.scheduler.runner.tasks() & known.keys(), key=lambda task: known[task].key
        )
        return table([row for task in tasks if (row := self._cast.row_of(task))][:_MOST_ROWS])

    # For the scheduler.

    def between_steps(self) -> None:
        for fault in self.faults.armed:
            self.faults.pass_a_point(fault)

    def stepped(self, task: Task) -> None:
        if self.timeline is not None and self.problem is None:
            self.timeline.add(self.scheduler.now, self._cast.row_of(task))

    def jumped(self, seconds: float) -> None:
        self._note(f"{seconds:g} s pass before any task runs")

    def touched_the_outside(self, task: Task, what: str) -> None:
        row = self._cast.row_of(task)
        if row is not None or not self.outside:
            self.outside[what if row is None else f"{what} at {row[2]}"] = None

    def stuck(self, why: str) -> None:
        self._fail(why, f"{why[0].upper()}{why[1:]}.\n{self._who_waits()}")

    # For the core.

    def new_random(self) -> random.Random:
        return random.Random(f"system {self.plan.schedule} {len(self._systems)}")

    def system_opened(self, runtime: Runtime) -> None:
        self._systems.append(runtime)
        if self.timeline is not None:
            runtime.events.listeners.append(self._note_event)

    def system_drained(self, runtime: Runtime, last_serial: int) -> None:
        for kind, what in self._left_undone(runtime, last_serial):
            self._fail(kind, f"{kind}: {what}, and the system is closing.\n{self._who_waits()}")
            return

    def _left_undone(self, runtime: Runtime, last_serial: int) -> Iterator[tuple[str, str]]:
        inboxes = runtime.inboxes.values()
        for wait in (wait for inbox in inboxes for wait in inbox.waits):
            waiting = isinstance(wait, Asking) and wait.message.first_serial <= last_serial
            if waiting and not wait.is_over():
                yield "An unanswered ask", f"{wait.strand.name} {wait.describe()}"
        # If the only timers left are the systems' own, nothing but its timeout could end a turn.
        own_timers = sum(each.timers.next_alarm() < math.inf for each in self._systems)
        if self.scheduler.runner.count_deadlines() > own_timers:
            return
        for taker in (taker for inbox in inboxes for taker in inbox.takers):
            message = taker.message
            has_waited = taker.began < self.scheduler.now and not taker.strand.paused
            if message is not None and message.first_serial <= last_serial and has_waited:
                yield "A hang", f"{taker.path}.{message.handler.name} cannot end"


def _described(error: BaseException) -> str:
    if isinstance(error, BaseExceptionGroup):
        return "\n".join(map(_described, error.exceptions))
    text = summary(error).replace(f"{type(error).__module__}.", "", 1)
    frames = [each for each in traceback.walk_tb(error.__traceback__) if is_users(each[0])]
    if not frames or isinstance(error, Deadlock):
        return text
    return "{}\n  {}  {}".format(text, *line_of(*frames[-1]))
