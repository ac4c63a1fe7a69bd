"""`explore`: runs a scenario under many schedules, and reports the first failure.

A schedule decides the order of the tasks' steps. A point is a moment at which a fault can be
injected. The rest of the simulator is imported late, because the pytest plugin loads this module in
every test session.
"""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Awaitable, Callable
from typing import Literal

import anyio
import attrs

from supervisors.lowlevel import name_of
from supervisors.utils import check_choice, check_count, check_seconds

from .results import Exploration, UnnoticedErrorWarning
from .simulation import Simulation

BACKEND_CHOICES = ("trio", "asyncio", "both")


@attrs.define
class PytestOptions:
    """The values of the `--actorkit-` options. The pytest plugin sets them."""

    seed: int | None = None
    runs: int | None = None
    backend: Literal["trio", "asyncio", "both"] | None = None


pytest_options = PytestOptions()


def explore(
    scenario: Callable[[Simulation], Awaitable[object]],
    *,
    runs: int = 200,
    seed: int | None = None,
    jumps: float = 1.0,
    steps: int = 100_000,
    backend: Literal["trio", "asyncio", "both"] | None = None,
    delay_yields: bool = False,
    strict: bool = False,
) -> Exploration:
    """Run a scenario under many schedules, in virtual time. Call this from a plain `def` test.

    The first run has no fault, and counts the points at which the scenario allows one. The next
    runs inject a fault at each point in turn, and each later run takes a new schedule. The first
    failure ends the exploration. Points that were not tried do not fail the test, so check the
    result's `points` and `points_missed` where they matter.

    Args:
        scenario: An async function that takes a `Simulation`.
        runs: The number of runs on each backend. pytest's `--actorkit-runs` overrides it.
        seed: Selects the runs. The default is pytest's `--actorkit-seed`, or else 0. With the
            seed of a failure, the first run is the run that failed.
        jumps: The total seconds by which a run's clock may jump ahead while tasks are ready. This
            makes timeouts race with work.
        steps: The maximum number of steps in one run. On asyncio, each callback is a step.
        backend: The event loop. The default is pytest's `--actorkit-backend`, or else "trio".
            With "both", the result adds up the two explorations.
        delay_yields: On asyncio, lets `sleep(0)` and anyio's checkpoints take any number of the
            loop's iterations, as I/O would. Real asyncio never does that, so code that counts
            iterations may fail. On trio, any checkpoint can already be delayed.
        strict: Makes an error that does not reach the scenario fail the run, instead of causing a
            warning.

    Returns:
        What the runs have covered.

    Raises:
        ScheduleFailure: In some run, the scenario raised an error, hung, took more than `steps`
            steps, leaked a semaphore's slot, or left an ask unanswered.
        TypeError: `scenario` is not a function that takes one argument.
        ValueError: An option is out of range.
        RuntimeError: An event loop is already running in this thread.

    Warns:
        UnnoticedErrorWarning: A told message, a supervised task, or an asyncio task or callback
            failed, and the error did not reach the scenario.
    """
    __tracebackhide__ = True
    runs = pytest_options.runs or runs
    seed = (pytest_options.seed or 0) if seed is None else seed
    backend = (pytest_options.backend or "trio") if backend is None else backend
    _check(scenario, runs, seed, jumps, steps, backend)
    from .backends import open_backend
    from .run import RunPlan
    from .sweep import Coverage, sweep

    coverage = Coverage()
    for name in ("trio", "asyncio"):
        if backend in (name, "both"):
            with open_backend(name) as opened:
                plan = RunPlan(scenario, opened, jumps, steps, delay_yields, strict)
                sweep(plan, seed, runs, coverage)
    result = coverage.result()
    for text in result.errors:
        warnings.warn(text, UnnoticedErrorWarning, stacklevel=2)
    return result


def _check(scenario: object, runs: int, seed: int, jumps: float, steps: int, backend: str) -> None:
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
    check_choice("explore: backend", backend, BACKEND_CHOICES)
    try:
        anyio.lowlevel.current_token()
    except anyio.NoEventLoopError:
        return
    raise RuntimeError("explore runs its own event loop: call it from a plain `def` test")
