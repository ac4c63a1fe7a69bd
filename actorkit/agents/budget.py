"""What a run may spend, and the count of what it has."""

from __future__ import annotations

import math
from collections import deque
from typing import ClassVar

import attrs

from supervisors.utils import check_count, check_seconds

from ..base import stored_as
from ..core import current_interceptor, noted
from .messages import Usage
from .result import StopReason

_MORE_STEPS = 10
_STEPS_FOR_EACH_PLANNED = 3
_STEPS_JUDGED = 5
_LARGEST_RESERVE = 0.9


@stored_as("Budget")
@attrs.frozen(kw_only=True)
class Budget:
    """The bounds of one run, with all the work of its team.

    `steps` counts replies of the model: a fixed number, or one that starts at the first of a pair
    and may grow to the second. A `reserve` of the `tokens` and `seconds` is kept for the answer.
    """

    steps: int | tuple[int, int] = (30, 100)
    tokens: int | None = None
    seconds: float | None = 3600
    reserve: float = 0.2

    _actorkit_is_a_setting: ClassVar[bool] = True
    """A message is the same message with another budget, when a durable turn runs again."""

    def __attrs_post_init__(self) -> None:
        if isinstance(self.steps, tuple) and len(self.steps) == 2:
            check_count("Budget: steps", self.steps[0])
            check_count("Budget: the second of steps", self.steps[1], least=self.steps[0])
        else:
            check_count("Budget: steps", self.steps)
        if self.tokens is not None:
            check_count("Budget: tokens", self.tokens)
        if self.seconds is not None:
            check_seconds("Budget: seconds", self.seconds)
        if not (isinstance(self.reserve, int | float) and 0 <= self.reserve < 1):
            raise ValueError(f"Budget: reserve is a share from 0 to below 1, not {self.reserve!r}")


def _range_of(budget: Budget) -> tuple[int, int]:
    return budget.steps if isinstance(budget.steps, tuple) else (budget.steps, budget.steps)


def tighter(given: Budget, own: Budget) -> Budget:
    (first, most), (own_first, own_most) = _range_of(given), _range_of(own)
    return Budget(
        steps=(min(first, own_first), min(most, own_most)),
        tokens=min(filter(None, (given.tokens, own.tokens)), default=None),
        seconds=min(filter(None, (given.seconds, own.seconds)), default=None),
        reserve=max(given.reserve, own.reserve),
    )


class Meter:
    """A member of a team is given a share of what is left, and reports what it spent. Unlike a
    common account, that gives the same decisions when a durable turn runs again.
    """

    def __init__(self, budget: Budget) -> None:
        self.usage, self.steps, self.seconds = Usage(), 0, 0.0
        self._first = self._limit = 0
        self.set_budget(budget)
        self._has_stopped = False
        self._fruitful: deque[bool] = deque(maxlen=_STEPS_JUDGED)

    def set_budget(self, budget: Budget) -> None:
        """What has been spent stays spent, and the limit of steps keeps what it has grown by."""
        self._reserve, growth = budget.reserve, self._limit - self._first
        self._tokens, self._seconds = budget.tokens or math.inf, budget.seconds or math.inf
        self._first, self._most = _range_of(budget)
        self._limit = min(self._first + growth, self._most)

    def add(self, usage: Usage, steps: int) -> None:
        self.usage += usage
        self.steps += steps

    def add_time(self, seconds: float) -> None:
        """Recorded, so that neither downtime nor the speed of a re-run changes a decision."""
        self.seconds = noted("seconds spent", round(self.seconds + seconds, 6))

    def show(self) -> None:
        """In the trace of the caller's turn: what is spent, and the limit."""
        if (interceptor := current_interceptor()) is not None:
            spent = {"steps": self.steps, "tokens": self.usage.tokens, "seconds": self.seconds}
            limits = (
                it if it < math.inf else None for it in (self._limit, self._tokens, self._seconds)
            )
            interceptor.annotate(
                {"budget": {name: [it, next(limits)] for name, it in spent.items()}}
            )

    def judge_step(self, fruitful: bool, planned: int = 0) -> None:
        """The limit grows with the length of the plan, and while most steps bring something new."""
        self._fruitful.append(fruitful)
        limit = max(self._limit, self._first + _STEPS_FOR_EACH_PLANNED * planned)
        if self.steps + 1 >= limit and 2 * sum(self._fruitful) > len(self._fruitful):
            limit = max(limit, self.steps) + _MORE_STEPS
        self._limit = min(limit, self._most)

    def tokens_left(self) -> float:
        return self._tokens - self.usage.tokens

    def seconds_left(self) -> float:
        return self._seconds - self.seconds

    def seconds_to_work(self) -> float:
        return self._seconds * (1 - self._reserve) - self.seconds

    def steps_left(self) -> int:
        return self._limit - self.steps

    def kept_back(self, final_input: int) -> float:
        has_reserve = self._reserve and self._tokens < math.inf
        return max(self._tokens * self._reserve, final_input) if has_reserve else 0

    def stop_working(self) -> None:
        """A reply has used all the tokens but the reserve."""
        self._has_stopped = True

    def reason_to_finish(self, next_input: int) -> StopReason | None:
        """Why the next step must be the last. The last one reads at least as much as it would."""
        if self._has_stopped or self.tokens_left() - next_input < self.kept_back(next_input):
            return "tokens"
        if self.seconds_to_work() < 1e-5:
            return "time"
        return "steps" if self.steps_left() <= 1 else None

    def share(self, among: int = 1, *, final_input: int | None = None) -> Budget | StopReason:
        """An equal part of what is left, or what has run out.

        With `final_input`, room is kept for a final answer that reads so many tokens.
        """
        steps, most = self.steps_left(), self._most - self.steps
        tokens, seconds = self.tokens_left(), self.seconds_left()
        if final_input is not None:
            steps, most, seconds = steps - 1, most - 1, self.seconds_to_work()
            tokens -= max(self._tokens * self._reserve, final_input) if tokens < math.inf else 0
        if tokens < among:
            return "tokens"
        if seconds < 1e-5:
            return "time"
        if steps < among:
            return "steps"
        reserve = self._reserve
        if final_input is None and tokens < math.inf:
            # It gives the answer, so it gets the reserve.
            reserve = min(self.kept_back(0) / tokens, _LARGEST_RESERVE)
        return Budget(
            steps=(steps // among, most // among),
            tokens=int(tokens // among) if tokens < math.inf else None,
            seconds=seconds if seconds < math.inf else None,
            reserve=reserve,
        )


Share = Budget | StopReason
"""A member's part of a budget, or what has run out."""
