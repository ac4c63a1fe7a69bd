"""What `explore` returns, raises and warns of."""

from __future__ import annotations

import attrs

from ..base import stored_as


@stored_as("actorkit.testing.exploring.ScheduleFailure")
class ScheduleFailure(AssertionError):
    """A run of `explore` failed. If the scenario raised an error, that error is the `__cause__`.

    Attributes:
        seed: `explore(scenario, seed=failure.seed)` begins with the run that failed. Pass the same
            other options as before, such as `backend`.
        runs: The number of runs, including the run that failed.
        switches: The number of forced task switches that the failure needs after shrinking. A
            forced switch is a departure from the default order of tasks.
    """

    def __init__(self, text: str, seed: int = 0, runs: int = 0, switches: int = 0) -> None:
        super().__init__(text)
        self.seed = seed
        self.runs = runs
        self.switches = switches


class UnnoticedErrorWarning(UserWarning):
    """In a run of `explore`, something failed and the error did not reach the scenario.

    The error came from a told message, a turn whose asker had left, a supervised task, a lifespan,
    or an asyncio callback or task that nobody awaited. Pass `strict=True` to fail the run instead.
    """


@attrs.frozen
class Exploration:
    """What `explore` covered without finding a failure. `str()` gives a summary in one line.

    Attributes:
        runs: The number of runs, on all backends together.
        schedules: The number of different orders of steps among the runs.
        points: The number of different points at which a fault was injected.
        points_missed: The number of points in the first schedule that were not tried within `runs`.
        unrepeatable: The real threads, sockets and processes that runs waited for.
        errors: Up to 20 kinds of error that did not reach the scenario, and how to replay each.
    """

    runs: int
    schedules: int
    points: int
    points_missed: int
    unrepeatable: tuple[str, ...]
    errors: tuple[str, ...] = ()

    def __str__(self) -> str:
        counts = {"run": self.runs, "distinct schedule": self.schedules, "point": self.points}
        text = ", ".join(f"{count:,} {noun}{'s' * (count != 1)}" for noun, count in counts.items())
        if self.points_missed:
            text += f"; the sweep was cut short, and needs {self.points_missed:,} more runs"
        if self.unrepeatable:
            text += f"; a run may not replay, because of {', '.join(self.unrepeatable)}"
        if count := len(self.errors):
            text += f"; {count} kind{'s' * (count > 1)} of unnoticed error"
        return text
