"""Who runs next. A schedule is written down as its departures from one plain order."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from random import Random
from typing import Any, Protocol

# A task by its descent: (0, 2) is the third task that the scenario started. Unlike a count of all
# tasks, this means the same task in another schedule.
TaskKey = tuple[int, ...]
# The task that the plain order would run, the steps it has taken, and how often it has been
# passed over since. This too keeps its meaning when other departures are removed.
Moment = tuple[TaskKey, int, int]
# The task that ran instead. None is a jump of the clock to the next deadline.
Departures = Mapping[Moment, TaskKey | None]

_MOST_ALTERNATIVES = 8


class Runnable:
    __slots__ = ("task", "key", "steps", "passed_over", "children", "woke", "rank")

    def __init__(self, task: Any, key: TaskKey) -> None:
        self.task = task
        self.key = key
        self.steps = self.passed_over = self.children = self.woke = 0
        self.rank: float | None = None

    def moment(self) -> Moment:
        return self.key, self.steps, self.passed_over


class Strategy(Protocol):
    def choose(self, ready: Sequence[Runnable], plain: Runnable, may_jump: bool) -> Runnable | None:
        """One of `ready`; or None, if it `may_jump`."""


class Scripted:
    def __init__(self, departures: Departures) -> None:
        self._departures = departures

    def choose(self, ready: Sequence[Runnable], plain: Runnable, may_jump: bool) -> Runnable | None:
        key = self._departures.get(plain.moment(), plain.key)
        if key is None and may_jump:
            return None
        return next((each for each in ready if each.key == key), plain)


class Surveyor:
    """Keeps to the plain order, and notes every departure that it could have made."""

    def __init__(self) -> None:
        self.possible: list[Departures] = []

    def choose(self, ready: Sequence[Runnable], plain: Runnable, may_jump: bool) -> Runnable | None:
        others = [each.key for each in ready[:_MOST_ALTERNATIVES] if each is not plain]
        self.possible += [{plain.moment(): key} for key in (*others, *[None] * may_jump)]
        return plain


class RandomWalk:
    """At each step, with some chance, any task. It finds races between nearby steps."""

    def __init__(self, dice: Random) -> None:
        self._dice = dice
        self._restlessness = dice.choice([1, 1, 0.5, 0.2])
        self._jumpiness = dice.choice([0, 0.03, 0.3])

    def choose(self, ready: Sequence[Runnable], plain: Runnable, may_jump: bool) -> Runnable | None:
        roll = self._dice.random
        if may_jump and roll() < self._jumpiness:
            return None
        return ready[int(roll() * len(ready))] if roll() < self._restlessness else plain


class Priorities:
    """The task of highest rank, which now and then drops to the lowest (as in PCT).

    It finds bugs that need one task to be held back for a long time.
    """

    def __init__(self, dice: Random) -> None:
        self._dice = dice
        self._demotions = dice.choice([0.3, 0.1, 0.03])
        self._jumpiness = dice.choice([0, 0.03, 0.3])
        self._lowest = 0.0

    def choose(self, ready: Sequence[Runnable], plain: Runnable, may_jump: bool) -> Runnable | None:
        roll = self._dice.random
        if may_jump and roll() < self._jumpiness:
            return None
        chosen = max(ready, key=self._rank)
        if roll() < self._demotions:
            chosen.rank = self._lowest = self._lowest - 1
        return chosen

    def _rank(self, runnable: Runnable) -> float:
        if runnable.rank is None:
            runnable.rank = self._dice.random()
        return runnable.rank


def strategy_for(seed: int) -> Strategy:
    dice = Random(seed)
    return RandomWalk(dice) if dice.random() < 0.5 else Priorities(dice)
