"""Keeping a run's requests within its model's window."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from ..current import report
from ..errors import ModelError
from .summaries import summarise, where_to_cut

if TYPE_CHECKING:
    from .run import AgentRun

_STEPS_AFTER_A_FAILURE = 5
_MOST_OVERFLOWS = 4
_AFTER_AN_OVERFLOW = 0.6


class Fitting:
    def __init__(self, run: AgentRun) -> None:
        self._run, self._context = run, run.context
        self._not_before = self._overflows = 0

    async def before_a_step(self) -> None:
        context, share = self._context, self._run.policy.summarise_at
        if context.mask_in_batches(self._run.policy):
            report(self._run.agent, "context", "masked")
        is_full = share is not None and context.tokens() >= share * context.window
        if is_full and context.steps >= self._not_before:
            await self._summarise()

    async def after_an_overflow(self) -> bool:
        """Whether it has become smaller. The window is evidently less than was thought."""
        context, before = self._context, self._context.tokens()
        self._overflows += 1
        if self._run.policy.summarise_at is None or self._overflows > _MOST_OVERFLOWS:
            return False
        context.window = min(context.window, before)
        if not await self._summarise():
            context.mask_to(context.window * _AFTER_AN_OVERFLOW)
        return context.tokens() < before

    def it_fitted(self) -> None:
        self._overflows = 0

    async def _summarise(self) -> bool:
        run, context = self._run, self._context
        cut = where_to_cut(context, self._run.policy.keep_rounds, run.task)
        if cut is None or context.tokens() > run.meter.tokens_left() / 2:
            return False
        model, spend = run.agent.summariser or run.model, partial(run.meter.add, steps=0)
        window = min(context.window, run.decisions.keep("window of the summariser", model.window))
        try:
            with run.time_limit() as scope:
                await summarise(context, cut, run.task, model, window, spend)
            if not scope.cancelled_caught:
                report(run.agent, "context", "summarised")
                return True
            failure = "the run's time is up"
        except ModelError as error:
            failure = str(error)
        finally:
            run.count_time()
        self._not_before = context.steps + _STEPS_AFTER_A_FAILURE
        run.warn("context", f"the history stays as it is, for want of a summary: {failure}")
        return False
