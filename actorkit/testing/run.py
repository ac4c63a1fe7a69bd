"""One run of a scenario, and the checks that every run must pass."""

from __future__ import annotations

import gc
import inspect
import random
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

import attrs

from supervisors.lowlevel import Node, Tree
from supervisors.utils import leaf_errors, unwrap_single_error

from ..base import ActorStopped, NativeTask, current_loop
from ..core import ActorCell, Event, Runtime
from .backends import Backend
from .causes import Cause
from .descriptions import TaskDescriber
from .killing import Killed, Program, check_alive, current_program, is_killed
from .problems import Problem, is_always_a_bug, problem_from_error, unfinished_work
from .scheduler import MAX_REAL_WAIT, CannotUnwind
from .simulation import FaultInjector, InjectedCrash, Simulation
from .strategies import Departures, Scripted, Strategy, strategy_for
from .timeline import Timeline

Scenario = Callable[[Simulation], Awaitable[object]]

SCHEDULES = 2**32
"""A seed encodes both a schedule and the point of the fault: schedule + point * SCHEDULES."""
MAX_UNNOTICED = 20
TIMELINE_STEPS = 2000
_HANG_AFTER_SECONDS = 60


@attrs.frozen
class RunPlan:
    """Everything that determines a run. The same plan gives the same run."""

    scenario: Scenario
    backend: Backend
    jumps: float
    steps: int
    delay_yields: bool
    strict: bool
    schedule: int = 0
    """The seed of the strategy, and of every other source of randomness."""
    point: int = 0
    """The point at which a fault is injected, or 0 for no fault."""
    departures: Departures | None = None
    """If given, the run makes exactly these departures instead of using a random strategy."""


class SimulationRun:
    """Implements two protocols: `SchedulerObserver`, and `Simulator` for the core."""

    def __init__(
        self, plan: RunPlan, *, timeline_until: int | None = None, strategy: Strategy | None = None
    ) -> None:
        self.plan = plan
        self.problem: Problem | None = None
        self.failed_at = 0
        self.unnoticed_errors: dict[str, Problem] = {}
        """The errors that did not reach the scenario, by their kind."""
        self.timeline = None if timeline_until is None else Timeline()
        self._timeline_until = timeline_until or 0
        self.abandoned = False
        """True if the run's tasks did not end even after they were cancelled."""
        self.faults = FaultInjector(plan.point, lambda text: self._note(lambda: text))
        self.stubs: dict[object, Callable[..., object]] = {}
        self.leak_checks: list[Callable[[], list[str]]] = []
        self.real_waits: dict[str, None] = {}
        """Descriptions of the real threads, sockets and processes that the run waited for."""
        departures = plan.departures
        if strategy is None:
            strategy = strategy_for(plan.schedule) if departures is None else Scripted(departures)
        self.scheduler = plan.backend.new_scheduler(
            strategy,
            self,
            jumps=plan.jumps,
            steps=plan.steps,
            seed=plan.schedule,
            delay_yields=plan.delay_yields,
        )
        self._clock = plan.backend.clock
        self._describer = TaskDescriber(self.scheduler, plan.backend.locks)
        self._systems: dict[Runtime, Program | None] = {}
        self._cancellations: dict[NativeTask, Cause] = {}
        self._rng = random.Random(f"scenario {plan.schedule}")

    @property
    def seed(self) -> int:
        """The seed with which `explore` begins with this run."""
        return self.plan.schedule + SCHEDULES * self.plan.point * self.faults.injected

    def execute(self) -> SimulationRun:
        random.seed(self.plan.schedule)
        self._clock.reset()
        self.plan.backend.locks.clear()
        try:
            with _no_garbage_collection():
                self.scheduler.run(self._main)
        except CannotUnwind:
            self.abandoned = True
        except BaseException as error:
            self._raised(unwrap_single_error(error))
        self._check_after_run()
        return self

    async def _main(self) -> None:
        loop = current_loop()
        loop.simulator, loop.epoch = self, self._clock.epoch - loop.time()
        work = self.plan.scenario(Simulation(self.faults, self.stubs, self._rng, self.scheduler))
        if not inspect.isawaitable(work):
            raise TypeError("a scenario is an async function: write `async def`")
        try:
            await work
        except Exception as error:
            # The error counts now, because asyncio's clean-up of other tasks may hang.
            self._raised(unwrap_single_error(error))

    def _fail(self, problem: Problem, step: int | None = None) -> None:
        if self.problem is None:
            self.problem, self.failed_at = problem, step or len(self.scheduler.order)

    def _raised(self, error: BaseException) -> None:
        if isinstance(error, KeyboardInterrupt) or type(error).__name__ in ("Skipped", "XFailed"):
            raise error
        self._fail(problem_from_error(error, self.plan.backend.name))

    def _check_after_run(self) -> None:
        for system, program in self._systems.items():
            for letter in system.dead_letters:
                error = letter.error
                was_undelivered = isinstance(error, ActorStopped) and error.path == letter.path
                if is_always_a_bug(error) or not (was_undelivered or (program and program.killed)):
                    self.unnoticed(f"{letter.path}.{letter.handler}, which was told", error)
        if leaks := [leak for check in self.leak_checks for leak in check()]:
            self._fail(Problem("leak", "\n  ".join(["A leaked slot:", *leaks])))

    def _note(self, text: Callable[[], str]) -> None:
        if self.timeline is not None and self._steps_to_failure() >= 0:
            self.timeline.add_note(self._clock.now, text)

    def _note_event(self, event: Event) -> None:
        if self.timeline is not None and self._steps_to_failure() >= 0:
            self.timeline.add_event(self._clock.now, event)

    def _note_cause(self, task: NativeTask, verb: str, cause: Cause) -> None:
        if self.timeline and 0 <= self._steps_to_failure() <= TIMELINE_STEPS:
            self.timeline.add_cause(
                self._clock.now, self._describer.row_of_cause(task, verb, cause)
            )

    def _steps_to_failure(self) -> int:
        return -1 if self.problem else self._timeline_until - len(self.scheduler.order)

    # The `SchedulerObserver` protocol.

    def has_faults(self) -> bool:
        return bool(self.faults.armed)

    def between_steps(self) -> None:
        for fault in self.faults.armed:
            self.faults.pass_point(fault)

    def stepped(self, task: NativeTask) -> None:
        if self.timeline and 0 <= self._steps_to_failure() <= TIMELINE_STEPS:
            self.timeline.add(self._clock.now, self._describer.row_of(task))

    def keeps_timeline(self) -> bool:
        return self.timeline is not None

    def cancelled(self, task: NativeTask, cause: Cause) -> None:
        if cause.by is task and not cause.is_direct:
            return  # actorkit is closing one of its own task groups.
        # A cancel scope cancels every await in it, but only the first of them is news.
        if self._cancellations.get(task) is not cause:
            self._cancellations[task] = cause
            self._note_cause(task, "cancelled", cause)

    def woken(self, task: NativeTask, cause: Cause) -> None:
        # Timers, the ends of tasks and actorkit's messages already have their rows.
        if not isinstance(cause.by, str) and cause.by is not task and cause.is_direct:
            self._note_cause(task, "woken", cause)

    def forced(self, text: str, *tasks: NativeTask) -> None:
        if self.timeline is not None:
            name_of = self._describer.name_of
            self._note(lambda: "forced switch: " + text.format(*map(name_of, tasks)))

    def waited_for_real_world(self, what: str, *tasks: NativeTask) -> None:
        rows = filter(None, map(self._describer.row_of, tasks))
        place = next((place for _, _, place in rows if place), None)
        if place or not self.real_waits:
            self.real_waits[f"{what} at {place}" if place else what] = None

    def unnoticed(self, where: str, error: BaseException, step: int | None = None) -> None:
        if all(isinstance(leaf, InjectedCrash | Killed) for leaf in leaf_errors(error)):
            return
        problem = problem_from_error(error, self.plan.backend.name, f"In {where}: ")
        if self.plan.strict or is_always_a_bug(error) or problem.is_wrong_backend:
            self._fail(problem, step)
        if self.problem is not problem and len(self.unnoticed_errors) < MAX_UNNOTICED:
            self.unnoticed_errors.setdefault(problem.kind, problem)

    def stuck(self, idle: bool) -> None:
        steps, now, last_step = f"{self.plan.steps:,} steps", self._clock.now, None
        if idle:
            kind, why = "A hang", "every task waits, and no timer is set"
            if self.real_waits:
                why += f". No real thread, socket or process answered within {MAX_REAL_WAIT:g} s"
        elif self.scheduler.slept > _HANG_AFTER_SECONDS:
            kind, why = "A hang", f"after {steps} and {now:,.0f} s, timers alone keep it running"
            why += ". If it only needs longer, pass a larger `steps`"
            last_step = self.scheduler.last_step_before_repetition()
        else:
            kind, why = "A livelock", f"it was still running after {steps}"
        self._fail(Problem(kind, f"{kind}: {why}.\n{self._describer.waiting_tasks()}"), last_step)

    # The `Simulator` protocol.

    def new_random(self) -> random.Random:
        return random.Random(f"system {self.plan.schedule} {len(self._systems)}")

    def choose_burst(self, usual: int) -> int:
        # On trio, a task that yields may be chosen again at once, so one size covers all sizes.
        if self.plan.backend.name == "trio":
            return 1
        return random.Random(f"burst {self.plan.schedule}").choice([usual, usual, 1, 2])

    def system_opened(self, system: Tree) -> None:
        assert isinstance(system, Runtime)
        program = self._systems[system] = current_program.get()
        if program is not None:
            program.systems.append(system)
        if self.timeline is not None:
            system.events.listeners.append(self._note_event)

    def check_alive(self) -> None:
        check_alive()

    async def wait_for_outside_work(self) -> None:
        await self.scheduler.wait_for_outside_work()

    def asker_missed(self, where: str, error: BaseException) -> None:
        if not is_killed():
            self.unnoticed(f"{where}, whose asker had left", error)

    def child_crashed(self, node: Node, error: BaseException) -> None:
        # The error of a turn reaches the asker, `asker_missed`, or the dead letters.
        in_a_turn = isinstance(node, ActorCell) and error is node.turn_loop.crash
        if not (in_a_turn or is_killed()):
            self.unnoticed(node.path, error)

    def system_drained(self, system: Tree, last_serial: int) -> None:
        assert isinstance(system, Runtime)
        if not is_killed():
            for kind, what in unfinished_work(system, last_serial, self.scheduler):
                tasks = self._describer.waiting_tasks()
                self._fail(Problem(kind, f"{kind}: {what}, and the system is closing.\n{tasks}"))
                return


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """The collector would run finalisers, such as an async generator's, at varying steps."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
