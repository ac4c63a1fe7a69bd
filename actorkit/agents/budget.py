"""The limits of a run, and the meter that counts what the run has spent."""

from __future__ import annotations

import math
from collections import deque
from decimal import Context, Decimal
from typing import ClassVar, NamedTuple

import attrs

from supervisors.utils import check_count, check_seconds

from ..base import stored_as
from ..core import current_interceptor, noted
from ..values import ADDED_FIELD
from .result import Result, StopReason
from .usage import Usage, as_optional_dollars

_STEP_INCREMENT = 10
_STEPS_PER_PLAN_ITEM = 3
_PROGRESS_WINDOW = 5
_MAX_RESERVE = 0.9
# Without its own context, `Decimal` sets a context variable, which every message would then carry.
_SMALLEST_SHARE = Decimal("1e-9", Context())


@stored_as("Budget")
@attrs.frozen(kw_only=True, repr=False)
class Budget:
    """The limits of one run, including all the work of its workers and team members.

    When only the reserve is left, or at the last step, the model is told to answer now. Each
    reply's `max_tokens` is lowered to what can still be paid for. A worker or a member gets a share
    of what is left, and what it does not spend comes back. The workers of one reply get equal
    shares.

    The size of a request is estimated before it is sent, so a run can exceed a limit by the error
    of that estimate. Summaries count, and so do attempts that break off in mid-stream. The calls
    that a tool or a memory makes to a model of its own do not count.

    Args:
        steps: How many replies the model may give. With a pair, the limit starts at the first
            number, and may grow to the second number while the run makes progress. It grows by
            three for each step of the plan in a `Notebook`. It also grows by ten when it is reached
            while most of the last five steps have brought a new result.
        tokens: The limit on input and output tokens together, or None for no limit.
        seconds: The time limit, or None for no limit. Waiting for an approval does not count, and
            neither does the time in which the program was down.
        cost: The limit in US dollars, or None for no limit. The model, its fallbacks and the
            summariser all need a price, or `run` raises `ValueError` before it calls any model. A
            worker without a price refuses its task in the same way, and its parent gets that error
            as the tool's result.
        reserve: The share of `tokens`, `seconds` and `cost` that is saved for the final answer.

    Raises:
        ValueError: A limit or the reserve is out of range.
    """

    steps: int | tuple[int, int] = (30, 100)
    tokens: int | None = None
    seconds: float | None = 3600
    reserve: float = 0.2
    cost: Decimal | None = attrs.field(default=None, converter=as_optional_dollars, **ADDED_FIELD)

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
        if self.cost == 0:
            raise ValueError("Budget: cost must be above 0")

    def __repr__(self) -> str:
        names = ("steps", "tokens", "seconds", "reserve", *(("cost",) if self.cost else ()))
        fields = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return f"{type(self).__name__}({fields})"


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
        cost=min(filter(None, (given.cost, own.cost)), default=None),
    )


class _Allowance(NamedTuple):
    """A limit that each token counts against. It is in tokens or in dollars."""

    name: StopReason
    left: float
    reserve: float
    per_input_token: float
    per_output_token: float

    def reserved(self, final_input: int) -> float:
        return max(self.reserve, final_input * self.per_input_token) if self.reserve else 0


def _affordable(amount: float, price: float) -> float:
    return amount / price if price else math.copysign(math.inf, amount)


class BudgetMeter:
    """Counts what one run has spent, and decides when the run must finish.

    Each member of a team gets a share of the remaining budget, and reports what it spent. Unlike
    one shared counter, this gives the same decisions when a durable turn runs again.
    """

    def __init__(self, budget: Budget) -> None:
        # Under a cost limit every price is known, so even a run without requests has a cost.
        self.usage = Usage() if budget.cost is None else Usage(cost=Decimal(0))
        self.steps, self.seconds = 0, 0.0
        self._initial_steps = self._step_limit = 0
        self.set_budget(budget)
        self.token_prices = 0.0, 0.0
        """The most dollars that one input token and one output token of the next request cost."""
        self._known_cost = Decimal(0)
        self._stopped_by: StopReason | None = None
        self._recent_progress: deque[bool] = deque(maxlen=_PROGRESS_WINDOW)

    def set_budget(self, budget: Budget) -> None:
        """Change the limits, but keep the totals so far and any growth of the step limit."""
        self._reserve, growth = budget.reserve, self._step_limit - self._initial_steps
        self._max_tokens, self._max_seconds = budget.tokens or math.inf, budget.seconds or math.inf
        self._max_cost = budget.cost
        self._initial_steps, self._max_steps = _step_range(budget)
        self._step_limit = min(self._initial_steps + growth, self._max_steps)

    def add(self, usage: Usage, steps: int) -> None:
        self.usage += usage
        self.steps += steps
        if usage.cost:
            self._known_cost += usage.cost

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
            if self._max_cost is not None or self.usage.cost:
                limit = None if self._max_cost is None else float(self._max_cost)
                budget["cost"] = [float(self._known_cost), limit]
            interceptor.annotate({"budget": budget})

    def update_step_limit(self, made_progress: bool, plan_length: int = 0) -> None:
        """Raise the step limit for a longer plan, and while most recent steps make progress."""
        self._recent_progress.append(made_progress)
        limit = max(self._step_limit, self._initial_steps + _STEPS_PER_PLAN_ITEM * plan_length)
        if self.steps + 1 >= limit and 2 * sum(self._recent_progress) > len(self._recent_progress):
            limit = max(limit, self.steps) + _STEP_INCREMENT
        self._step_limit = min(limit, self._max_steps)

    def _allowances(self) -> list[_Allowance]:
        allowances = []
        if self._max_tokens < math.inf:
            left = self._max_tokens - self.usage.tokens
            allowances.append(_Allowance("tokens", left, self._max_tokens * self._reserve, 1, 1))
        if self._max_cost is not None:
            left = float(self._max_cost - self._known_cost)
            reserve = float(self._max_cost) * self._reserve
            allowances.append(_Allowance("cost", left, reserve, *self.token_prices))
        return allowances

    def largest_input(self, output_tokens: int = 0) -> tuple[float, StopReason]:
        """Return how many input tokens can still be paid for, and the limit that decides this."""
        sizes = [
            (
                _affordable(it.left - output_tokens * it.per_output_token, it.per_input_token),
                it.name,
            )
            for it in self._allowances()
        ]
        return min(sizes, default=(math.inf, "tokens"))

    def largest_output(self, next_input: int, *, keep_reserve: bool) -> tuple[float, StopReason]:
        """Return how many tokens the next reply may have, and the limit that decides this."""
        if not (allowances := self._allowances()):
            return math.inf, "tokens"
        sizes = []
        for each in allowances:
            left = each.left - next_input * each.per_input_token
            left -= each.reserved(next_input) if keep_reserve else 0
            sizes.append((_affordable(left, each.per_output_token), each.name))
        return min(sizes)

    def seconds_left(self) -> float:
        return self._max_seconds - self.seconds

    def seconds_to_work(self) -> float:
        return self._max_seconds * (1 - self._reserve) - self.seconds

    def steps_left(self) -> int:
        return self._step_limit - self.steps

    def stop_working(self, limit: StopReason) -> None:
        """Make the next step the last, because a reply has used all but the limit's reserve."""
        self._stopped_by = limit

    def reason_to_finish(self, next_input: int) -> StopReason | None:
        """Return why the next step must be the last, or None if the run may continue.

        `next_input` is the size of the next request. The final request will be at least as large.
        """
        tokens, limit = self.largest_output(next_input, keep_reserve=True)
        if self._stopped_by or tokens < 0:
            return self._stopped_by or limit
        if self.seconds_to_work() < 1e-5:
            return "time"
        return "steps" if self.steps_left() <= 1 else None

    def share(self, among: int = 1, *, final_input: int | None = None) -> Budget | StopReason:
        """Return an equal part of the remaining budget, or the name of the limit that is reached.

        With `final_input`, enough is held back for a final request of that many tokens.
        """
        steps, maximum = self.steps_left(), self._max_steps - self.steps
        allowances, seconds, reserve = self._allowances(), self.seconds_left(), self._reserve
        left = {each.name: each.left for each in allowances}
        if final_input is not None:
            steps, maximum, seconds = steps - 1, maximum - 1, self.seconds_to_work()
            for each in allowances:
                left[each.name] -= max(each.reserve, final_input * each.per_input_token)
        tokens = int(left["tokens"] // among) if "tokens" in left else None
        cost = _rounded_down(left["cost"] / among) if "cost" in left else None
        if tokens is not None and tokens < 1:
            return "tokens"
        if cost is not None and cost <= 0:
            return "cost"
        if seconds < 1e-5:
            return "time"
        if steps < among:
            return "steps"
        if final_input is None and allowances:
            # The member that gets this share gives the final answer, so it gets the reserve.
            reserve = min(max(each.reserve / each.left for each in allowances), _MAX_RESERVE)
        return Budget(
            steps=(steps // among, maximum // among),
            tokens=tokens,
            seconds=_finite(seconds),
            reserve=reserve,
            cost=cost,
        )


def _rounded_down(dollars: float) -> Decimal:
    return Decimal(str(dollars)) // _SMALLEST_SHARE * _SMALLEST_SHARE


# A member's part of a budget, or the name of the limit that has been reached.
BudgetShare = Budget | StopReason
