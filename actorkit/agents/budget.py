"""The limits of a run, and the meter that counts what the run has spent."""

from __future__ import annotations

import math
from collections import deque
from typing import ClassVar

import attrs

from supervisors.utils import check_count, check_seconds

from ..base import stored_as
from ..core import current_interceptor, noted
from .messages import Usage
from .result import Result, StopReason

_STEP_INCREMENT = 10
_STEPS_PER_PLAN_ITEM = 3
_PROGRESS_WINDOW = 5
_MAX_RESERVE = 0.9


@stored_as("Budget")
@attrs.frozen(kw_only=True)
class Budget:
    """The limits of one run, including all the work of its workers and team members.

    Args:
        steps: How many replies the model may give. With a pair, the limit starts at the first
            number, and may grow to the second number while the run makes progress.
        tokens: The limit on input and output tokens together, or None for no limit.
        seconds: The time limit, or None for no limit. Waiting for an approval does not count.
        reserve: The share of `tokens` and `seconds` that is saved for the final answer.

    Raises:
        ValueError: A limit or the reserve is out of range.
    """

    steps: int | tuple[int, int] = (30, 100)
    tokens: int | None = None
    seconds: float | None = 3600
    reserve: float = 0.2

    # When a durable turn runs again, a message with a changed budget still matches its record.
    _actorkit_is_a_setting: ClassVar[bool] = True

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


def _step_range(budget: Budget) -> tuple[int, int]:
    return budget.steps if isinstance(budget.steps, tuple) else (budget.steps, budget.steps)


def _finite(limit: float) -> float | None:
    return limit if limit < math.inf else None


def tighter_budget(given: Budget, own: Budget) -> Budget:
    (initial, maximum), (own_initial, own_maximum) = _step_range(given), _step_range(own)
    return Budget(
        steps=(min(initial, own_initial), min(maximum, own_maximum)),
        tokens=min(filter(None, (given.tokens, own.tokens)), default=None),
        seconds=min(filter(None, (given.seconds, own.seconds)), default=None),
        reserve=max(given.reserve, own.reserve),
    )


class BudgetMeter:
    """Counts what one run has spent, and decides when the run must finish.

    Each member of a team gets a share of the remaining budget, and reports what it spent. Unlike
    one shared counter, this gives the same decisions when a durable turn runs again.
    """

    def __init__(self, budget: Budget) -> None:
        self.usage, self.steps, self.seconds = Usage(), 0, 0.0
        self._initial_steps = self._step_limit = 0
        self.set_budget(budget)
        self._has_stopped = False
        self._recent_progress: deque[bool] = deque(maxlen=_PROGRESS_WINDOW)

    def set_budget(self, budget: Budget) -> None:
        """Change the limits, but keep the totals so far and any growth of the step limit."""
        self._reserve, growth = budget.reserve, self._step_limit - self._initial_steps
        self._max_tokens, self._max_seconds = budget.tokens or math.inf, budget.seconds or math.inf
        self._initial_steps, self._max_steps = _step_range(budget)
        self._step_limit = min(self._initial_steps + growth, self._max_steps)

    def add(self, usage: Usage, steps: int) -> None:
        self.usage += usage
        self.steps += steps

    def add_time(self, seconds: float) -> None:
        # The total is recorded, so that neither downtime nor a faster re-run changes a decision.
        self.seconds = noted("seconds spent", round(self.seconds + seconds, 6))

    def add_run(self, run: Result[object] | BudgetMeter) -> None:
        self.add(run.usage, run.steps)
        self.add_time(run.seconds)

    def annotate_trace(self) -> None:
        """Add the totals and their limits to the trace span of the current turn."""
        if (interceptor := current_interceptor()) is not None:
            budget = {
                "steps": [self.steps, self._step_limit],
                "tokens": [self.usage.tokens, _finite(self._max_tokens)],
                "seconds": [self.seconds, _finite(self._max_seconds)],
            }
            interceptor.annotate({"budget": budget})

    def update_step_limit(self, made_progress: bool, plan_length: int = 0) -> None:
        """Raise the step limit for a longer plan, and while most recent steps make progress."""
        self._recent_progress.append(made_progress)
        limit = max(self._step_limit, self._initial_steps + _STEPS_PER_PLAN_ITEM * plan_length)
        if self.steps + 1 >= limit and 2 * sum(self._recent_progress) > len(self._recent_progress):
            limit = max(limit, self.steps) + _STEP_INCREMENT
        self._step_limit = min(limit, self._max_steps)

    def tokens_left(self) -> float:
        return self._max_tokens - self.usage.tokens

    def seconds_left(self) -> float:
        return self._max_seconds - self.seconds

    def seconds_to_work(self) -> float:
        return self._max_seconds * (1 - self._reserve) - self.seconds

    def steps_left(self) -> int:
        return self._step_limit - self.steps

    def reserved_tokens(self, final_input: int) -> float:
        has_reserve = self._reserve and self._max_tokens < math.inf
        return max(self._max_tokens * self._reserve, final_input) if has_reserve else 0

    def stop_working(self) -> None:
        """Make the next step the last, because a reply has used every token outside the reserve."""
        self._has_stopped = True

    def reason_to_finish(self, next_input: int) -> StopReason | None:
        """Return why the next step must be the last, or None if the run may continue.

        `next_input` is the size of the next request. The final request will be at least as large.
        """
        if self._has_stopped or self.tokens_left() - next_input < self.reserved_tokens(next_input):
            return "tokens"
        if self.seconds_to_work() < 1e-5:
            return "time"
        return "steps" if self.steps_left() <= 1 else None

    def share(self, among: int = 1, *, final_input: int | None = None) -> Budget | StopReason:
        """Return an equal part of the remaining budget, or the name of the limit that is reached.

        With `final_input`, enough is held back for a final request of that many tokens.
        """
        steps, maximum = self.steps_left(), self._max_steps - self.steps
        tokens, seconds = self.tokens_left(), self.seconds_left()
        if final_input is not None:
            steps, maximum, seconds = steps - 1, maximum - 1, self.seconds_to_work()
            tokens -= max(self._max_tokens * self._reserve, final_input) if tokens < math.inf else 0
        if tokens < among:
            return "tokens"
        if seconds < 1e-5:
            return "time"
        if steps < among:
            return "steps"
        reserve = self._reserve
        if final_input is None and tokens < math.inf:
            # The member that gets this share gives the final answer, so it gets the reserve.
            reserve = min(self.reserved_tokens(0) / tokens, _MAX_RESERVE)
        return Budget(
            steps=(steps // among, maximum // among),
            tokens=int(tokens // among) if tokens < math.inf else None,
            seconds=_finite(seconds),
            reserve=reserve,
        )


# A member's part of a budget, or the name of the limit that has been reached.
BudgetShare = Budget | StopReason
