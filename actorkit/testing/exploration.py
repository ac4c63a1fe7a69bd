"""`explore`: runs a scenario under many schedules, and reports the first failure.

A schedule decides the order of the tasks' steps. A point is a moment at which a fault can be
injected. Modules that import trio are imported late, because the pytest plugin loads this module in
every test session.
"""

from __future__ import annotations

import inspect
import itertools
import logging
import random
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING

import anyio
import attrs

from supervisors.lowlevel import name_of
from supervisors.utils import check_count, check_seconds

from ..base import stored_as
from .simulation import Simulation

if TYPE_CHECKING:
    from .run import SimulationRun

# A seed encodes both a schedule and the point of the fault: schedule + point * _SCHEDULES.
_SCHEDULES = 2**32
_DEFAULTS = {"jumps": 1.0, "steps": 100_000}


@stored_as("actorkit.testing.exploring.ScheduleFailure")
class ScheduleFailure(AssertionError):
    """A run of `explore` failed. If the scenario raised an error, that error is the `__cause__`.

    Attributes:
        seed: `explore(scenario, seed=failure.seed)` begins with the run that failed.
        runs: The number of runs, including the run that failed.
        switches: The number of forced task switches that the failure needs after shrinking. A
            forced switch is a departure from the default order of tasks.
    """

    def __init__(self, text: str, seed: int = 0, runs: int = 0, switches: int = 0) -> None:
        super().__init__(text)
        self.seed = seed
        self.runs = runs
        self.switches = switches


@attrs.frozen
class Exploration:
    """What `explore` covered without finding a failure."""

    runs: int
    schedules: int
    """The number of different orders of steps among the runs."""
    points: int
    """The number of different points at which a fault was injected."""
    points_missed: int
    """The number of points in the first schedule that were not tried within `runs`."""
    unrepeatable: tuple[str, ...]
    """The real threads, sockets and processes that runs waited for."""

    def __str__(self) -> str:
        text = f"{self.runs:,} runs, {self.schedules:,} distinct schedules, {self.points:,} points"
        if self.points_missed:
            text += f"; the sweep was cut short, and needs {self.points_missed:,} more runs"
        if self.unrepeatable:
            text += f"; a run may not replay, because of {', '.join(self.unrepeatable)}"
        return text


@attrs.define
class PytestOptions:
    """The values of `--actorkit-seed` and `--actorkit-runs`. The pytest plugin sets them."""

    seed: int | None = None
    runs: int | None = None


pytest_options = PytestOptions()


def explore(
    scenario: Callable[[Simulation], Awaitable[object]],
    *,
    runs: int = 200,
    seed: int | None = None,
    jumps: float = 1.0,
    steps: int = 100_000,
) -> Exploration:
    """Run a scenario under many schedules, in virtual time. Call this from a plain `def` test.

    Args:
        scenario: An async function that takes a `Simulation`.
        runs: The number of runs. pytest's `--actorkit-runs` overrides it.
        seed: Selects the runs. The default is pytest's `--actorkit-seed`, or else 0.
        jumps: The total seconds by which a run's clock may jump ahead while tasks are ready. This
            makes timeouts race with work.
        steps: The maximum number of task steps in one run.

    Returns:
        What the runs have covered.

    Raises:
        ScheduleFailure: In some run, the scenario raised an error, hung, took more than `steps`
            steps, leaked a semaphore's slot, or left an ask unanswered.
    """
    __tracebackhide__ = True
    runs = pytest_options.runs or runs
    seed = (pytest_options.seed or 0) if seed is None else seed
    _check(scenario, runs, seed, jumps, steps)
    from .run import RunPlan, SimulationRun

    def run(schedule: int, point: int) -> SimulationRun:
        return SimulationRun(RunPlan(scenario, jumps, steps, schedule, point)).execute()

    schedules: set[int] = set()
    injected: set[int] = set()
    real_waits: dict[str, None] = {}
    sweep = _Sweep(seed)
    with _silence_logs_and_restore_random():
        for number, finished in enumerate(itertools.islice(sweep.runs(run), runs), 1):
            if finished.problem is not None:
                failure, cause = _failure(finished, number)
                raise failure from cause
            schedules.add(hash(tuple(finished.scheduler.order)))
            real_waits.update(finished.real_waits)
            if finished.faults.injected:
                injected.add(finished.plan.point)
    missed = len(set(range(1, sweep.first_points + 1)) - injected)
    return Exploration(runs, len(schedules), len(injected), missed, tuple(real_waits))


@attrs.define
class _Sweep:
    """Chooses the runs.

    The seed's own run comes first. Then a fault is injected at each point of that schedule in turn.
    After that, each run has a new schedule.
    """

    _seed: int
    first_points: int = 0

    def runs(self, run: Callable[[int, int], SimulationRun]) -> Iterator[SimulationRun]:
        point, schedule = divmod(self._seed, _SCHEDULES)
        clean = run(schedule, point)
        if clean.faults.injected:
            yield clean
            clean = run(schedule, 0)
        most = self.first_points = clean.faults.points
        yield clean
        for point in range(1, most + 1):
            yield run(schedule, point)
        rng, point = random.Random(f"schedules {self._seed}"), 0
        while True:
            finished = run(rng.randrange(_SCHEDULES), point)
            yield finished
            most = max(most, finished.faults.points)
            point = (point + 1) % (most + 1)


def _failure(failed: SimulationRun, number: int) -> tuple[ScheduleFailure, BaseException | None]:
    from .shrinking import rerun_with_timeline, shrink

    plan = failed.plan
    seed = plan.schedule + _SCHEDULES * plan.point * failed.faults.injected
    shown = None if failed.abandoned else rerun_with_timeline(shrink(failed))
    problem = (shown or failed).problem
    assert problem is not None
    switches = len((shown or failed).scheduler.departures)

    name = name_of(plan.scenario)
    parts = [f"{name} failed in run {number}.", problem.text]
    if shown is not None and (timeline := str(shown.timeline)):
        parts += [f"Timeline, with {switches} forced switch{'es' * (switches != 1)}:\n{timeline}"]
    if failed.abandoned:
        parts += ["A task swallows its cancellation, so the run had to be abandoned."]
    elif failed.real_waits or shown is None:
        cause = ", ".join(failed.real_waits) or (
            "something outside the simulation: state kept from an earlier run, the real clock,"
            " or chance that is not from `random`"
        )
        parts += [f"This run {'may' if shown else 'does'} not replay, because of {cause}."]
    options = {"jumps": plan.jumps, "steps": plan.steps}
    given = "".join(f", {key}={value}" for key, value in options.items() if value != _DEFAULTS[key])
    scenario = f"partial({name}, ...)" if isinstance(plan.scenario, partial) else name
    parts += [f"Replay: explore({scenario}, seed={seed}{given})"]
    return ScheduleFailure("\n\n".join(parts), seed, number, switches), problem.error


def _check(scenario: object, runs: int, seed: int, jumps: float, steps: int) -> None:
    if inspect.iscoroutine(scenario):
        scenario.close()
    if not callable(scenario):
        raise TypeError(f"explore takes an `async def scenario(sim)` itself, not {scenario!r}")
    try:
        inspect.signature(scenario).bind(None)
    except TypeError:
        raise TypeError(f"{name_of(scenario)} must take one argument, the Simulation") from None
    check_count("explore: runs", runs)
    check_count("explore: seed", seed, least=0)
    check_count("explore: steps", steps)
    check_seconds("explore: jumps", jumps, zero=True)
    if "trio" not in anyio.get_available_backends():
        raise ImportError('explore runs on trio: in a clone of actorkit, pip install ".[testing]"')
    try:
        anyio.lowlevel.current_token()
    except anyio.NoEventLoopError:
        return
    raise RuntimeError("explore runs its own event loop: call it from a plain `def` test")


@contextmanager
def _silence_logs_and_restore_random() -> Iterator[None]:
    # Injected faults would fill the log, and each run seeds the `random` module.
    with ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        for logger in map(logging.getLogger, ("actorkit", "supervisors")):
            restore.callback(setattr, logger, "disabled", logger.disabled)
            logger.disabled = True
        yield
