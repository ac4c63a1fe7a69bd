"""One run of a scenario, and the checks that every run must pass."""

from __future__ import annotations

import inspect
import random
from collections.abc import Awaitable, Callable

import attrs
import trio
from trio.lowlevel import Task

from supervisors.lowlevel import Node, Tree
from supervisors.utils import unwrap_single_error

from ..base import current_loop
from ..core import ActorCell, Event, Runtime
from .killing import check_alive, current_program, is_killed
from .problems import Problem, is_always_a_bug, problem_from_error, unfinished_work
from .scheduler import CannotUnwind, Scheduler
from .simulation import FaultInjector, Simulation
from .strategies import Departures, Scripted, Strategy, strategy_for
from .timeline import TaskDescriber, Timeline, table

Scenario = Callable[[Simulation], Awaitable[object]]

_EPOCH = 1_800_000_000
_MAX_ROWS = 20
_HANG_AFTER_SECONDS = 60


@attrs.frozen
class RunPlan:
    """Everything that determines a run. The same plan gives the same run."""

    scenario: Scenario
    jumps: float
    steps: int
    schedule: int
    """The seed of the strategy, and of every other source of randomness."""
    point: int
    """The point at which a fault is injected, or 0 for no fault."""
    departures: Departures | None = None
    """If given, the run makes exactly these departures instead of using a random strategy."""


class SimulationRun:
    """Implements two protocols: `SchedulerObserver`, and `Simulator` for the core."""

    def __init__(
        self, plan: RunPlan, *, timeline_from: int | None = None, strategy: Strategy | None = None
    ) -> None:
        self.plan = plan
        self.problem: Problem | None = None
        self.failed_at = 0
        self.timeline = None if timeline_from is None else Timeline()
        self._timeline_from = timeline_from or 0
        self.abandoned = False
        """True if the run's tasks did not end even after they were cancelled."""
        self.faults = FaultInjector(plan.point, self._note)
        self.stubs: dict[object, Callable[..., object]] = {}
        self.leak_checks: list[Callable[[], list[str]]] = []
        self.real_waits: dict[str, None] = {}
        """Descriptions of the real threads, sockets and processes that the run waited for."""
        departures = plan.departures
        if strategy is None:
            strategy = strategy_for(plan.schedule) if departures is None else Scripted(departures)
        self.scheduler = Scheduler(strategy, self, plan.jumps, plan.steps)
        self._describer = TaskDescriber()
        self._systems: list[Runtime] = []
        self._rng = random.Random(f"scenario {plan.schedule}")

    def execute(self) -> SimulationRun:
        random.seed(self.plan.schedule)
        try:
            trio.run(self._main, clock=self.scheduler)
        except trio.TrioInternalError as error:
            if not isinstance(error.__cause__, CannotUnwind):
                raise
            self.abandoned = True
        except BaseException as error:
            self._raised(unwrap_single_error(error))
        self._check_after_run()
        return self

    async def _main(self) -> None:
        trio.lowlevel.current_task().name = "scenario"
        self.scheduler.install()
        current_loop().simulator, current_loop().epoch = self, _EPOCH
        with trio.CancelScope():  # The scheduler cancels this scope to end a run that is stuck.
            work = self.plan.scenario(Simulation(self.faults, self.stubs, self._rng))
            if not inspect.isawaitable(work):
                raise TypeError("a scenario is an async function: write `async def`")
            await work

    def _fail(self, problem: Problem) -> None:
        if self.problem is None:
            self.problem, self.failed_at = problem, len(self.scheduler.order)

    def _raised(self, error: BaseException) -> None:
        if isinstance(error, KeyboardInterrupt) or type(error).__name__ in ("Skipped", "XFailed"):
            raise error
        self._fail(problem_from_error(error))

    def _check_after_run(self) -> None:
        for letter in (letter for system in self._systems for letter in system.dead_letters):
            if is_always_a_bug(letter.error):
                self._fail(
                    problem_from_error(
                        letter.error, f"In {letter.path}.{letter.handler}, which was told: "
                    )
                )
        if leaks := [leak for check in self.leak_checks for leak in check()]:
            self._fail(Problem("leak", "\n  ".join(["A leaked slot:", *leaks])))

    def _note(self, text: str) -> None:
        if self.timeline is not None and self.problem is None:
            self.timeline.add(self.scheduler.now, ("***", text, ""))

    def _note_event(self, event: Event) -> None:
        if self.timeline is not None and self.problem is None:
            self.timeline.add_event(self.scheduler.now, event)

    def _describe_waiting_tasks(self) -> str:
        known = self.scheduler.known
        tasks = sorted(
            self.scheduler.runner.tasks() & known.keys(), key=lambda task: known[task].key
        )
        return table([row for task in tasks if (row := self._describer.row_of(task))][:_MAX_ROWS])

    # The `SchedulerObserver` protocol.

    def between_steps(self) -> None:
        for fault in self.faults.armed:
            self.faults.pass_point(fault)

    def stepped(self, task: Task) -> None:
        if self.timeline and not self.problem and len(self.scheduler.order) >= self._timeline_from:
            self.timeline.add(self.scheduler.now, self._describer.row_of(task))

    def jumped(self, seconds: float) -> None:
        self._note(f"{seconds:g} s pass before any task runs")

    def waited_for_real_world(self, task: Task, what: str) -> None:
        row = self._describer.row_of(task)
        if row is not None or not self.real_waits:
            self.real_waits[what if row is None else f"{what} at {row[2]}"] = None

    def stuck(self, idle: bool) -> None:
        steps, now = f"{self.plan.steps:,} steps", self.scheduler.now
        if idle:
            kind, why = "A hang", "every task waits, and no timer is set"
        elif now > _HANG_AFTER_SECONDS + self.plan.jumps:
            kind, why = "A hang", f"after {steps} and {now:,.0f} s, timers alone keep it running"
        else:
            kind, why = "A livelock", f"it was still running after {steps}"
        self._fail(Problem(kind, f"{kind}: {why}.\n{self._describe_waiting_tasks()}"))

    # The `Simulator` protocol.

    def new_random(self) -> random.Random:
        return random.Random(f"system {self.plan.schedule} {len(self._systems)}")

    def system_opened(self, system: Tree) -> None:
        assert isinstance(system, Runtime)
        self._systems.append(system)
        if (program := current_program.get()) is not None:
            program.systems.append(system)
        if self.timeline is not None:
            system.events.listeners.append(self._note_event)

    def check_alive(self) -> None:
        check_alive()

    def child_crashed(self, node: Node, error: BaseException) -> None:
        # The error of a turn is checked elsewhere: it reaches the sender, or becomes a dead letter.
        in_a_turn = isinstance(node, ActorCell) and error is node.turn_loop.crash
        if is_always_a_bug(error) and not (in_a_turn or is_killed()):
            self._fail(problem_from_error(error, f"In {node.path}: "))

    def system_drained(self, system: Tree, last_serial: int) -> None:
        assert isinstance(system, Runtime)
        for kind, what in () if is_killed() else unfinished_work(system, last_serial):
            text = f"{kind}: {what}, and the system is closing.\n{self._describe_waiting_tasks()}"
            self._fail(Problem(kind, text))
            return
