"""Who runs next. A schedule is written down as its departures from one plain order."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from random import Random
from typing import Protocol

import attrs
from trio.lowlevel import Task

# A task by its descent: (0, 2) is the third task that the scenario started. Unlike a count of all
# tasks, this means the same task in another schedule.
TaskKey = tuple[int, ...]
# The task that the plain order would run, the steps it has taken, and how often it has been
# passed over since. This too keeps its meaning when other departures are removed.
DecisionPoint = tuple[TaskKey, int, int]
# The task that ran instead. None is a jump of the clock to the next deadline.
Departures = Mapping[DecisionPoint, TaskKey | None]

_MAX_ALTERNATIVES = 8


@attrs.define(eq=False)
class Runnable:
    task: Task
    key: TaskKey
    steps: int = 0
    passed_over: int = 0
    children: int = 0
    woke_at_step: int = 0
    rank: float | None = None

    def decision_point(self) -> DecisionPoint:
        return self.key, self.steps, self.passed_over


class Strategy(Protocol):
    def choose(
        self, ready: Sequence[Runnable], default: Runnable, may_jump: bool
    ) -> Runnable | None:
        """One of `ready`; or None, if it `may_jump`."""


@attrs.frozen
class Scripted:
    _departures: Departures

    def choose(
        self, ready: Sequence[Runnable], default: Runnable, may_jump: bool
    ) -> Runnable | None:
        key = self._departures.get(default.decision_point(), default.key)
        if key is None and may_jump:
            return None
        return next((each for each in ready if each.key == key), default)


class DepartureCollector:
    """Keeps to the plain order, and notes every departure that it could have made."""

    def __init__(self) -> None:
        self.possible: list[Departures] = []

    def choose(
        self, ready: Sequence[Runnable], default: Runnable, may_jump: bool
    ) -> Runnable | None:
        others = [each.key for each in ready[:_MAX_ALTERNATIVES] if each is not default]
        self.possible += [{default.decision_point(): key} for key in (*others, *[None] * may_jump)]
        return default


class RandomWalk:
    """At each step, with some chance, any task. It finds races between nearby steps."""

    def __init__(self, rng: Random) -> None:
        self._rng = rng
        self._switch_chance = rng.choice([1, 1, 0.5, 0.2])
        self._jump_chance = rng.choice([0, 0.03, 0.3])

    def choose(
        self, ready: Sequence[Runnable], default: Runnable, may_jump: bool
    ) -> Runnable | None:
        roll = self._rng.random
        if may_jump and roll() < self._jump_chance:
            return None
        return ready[int(roll() * len(ready))] if roll() < self._switch_chance else default


class Priorities:
    """The task of highest rank, which now and then drops to the lowest (as in PCT).

    It finds bugs that need one task to be held back for a long time.
    """

    def __init__(self, rng: Random) -> None:
        self._rng = rng
        self._demotion_chance = rng.choice([0.3, 0.1, 0.03])
        self._jump_chance = rng.choice([0, 0.03, 0.3])
        self._lowest = 0.0

    def choose(
        self, ready: Sequence[Runnable], default: Runnable, may_jump: bool
    ) -> Runnable | None:
        roll = self._rng.random
        if may_jump and roll() < self._jump_chance:
            return None
        chosen = max(ready, key=self._rank)
        if roll() < self._demotion_chance:
            chosen.rank = self._lowest = self._lowest - 1
        return chosen

    def _rank(self, runnable: Runnable) -> float:
        if runnable.rank is None:
            runnable.rank = self._rng.random()
        return runnable.rank


def strategy_for(seed: int) -> Strategy:
    rng = Random(seed)
    return RandomWalk(rng) if rng.random() < 0.5 else Priorities(rng)
