"""Going back to a mark, when a run keeps failing in one way or a user asks."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from ..messages import note, shortened
from .context import Context
from .conversation import View

_MAX_REPEATS = 3
_WITHIN_STEPS = 10
"""The marks that are kept reach back at least so far."""
_MAX_ROLLBACKS = 2
_MAX_CALLS_LISTED = 20


class Failure(NamedTuple):
    tool: str
    text: str

    def __str__(self) -> str:
        return f"{self.tool}: {shortened(self.text, 500)}"


class FailureTracker:
    """Counts a run's recent failures, once for each step. A tool's success clears its own."""

    def __init__(self, context: Context) -> None:
        self._context, self._start = context, context.view()
        self._failed_steps: dict[Failure, list[int]] = {}
        self._succeeded_calls: list[tuple[int, str]] = []
        self._rollbacks = 0

    def observe(self, failures: Iterable[Failure], successes: dict[str, str]) -> Failure | None:
        """`successes` maps each call, as text, to its tool. Returns a failure that is repeated."""
        step, tools = self._context.steps, set(successes.values())
        self._succeeded_calls += [(step, call) for call in successes]
        self._failed_steps = {
            failure: recent
            for failure, steps in self._failed_steps.items()
            if failure.tool not in tools
            and (recent := [each for each in steps if each > step - _WITHIN_STEPS])
        }
        for failure in dict.fromkeys(failures):
            self._failed_steps.setdefault(failure, []).append(step)
        return next(
            (failure for failure, each in self._failed_steps.items() if len(each) >= _MAX_REPEATS),
            None,
        )

    def roll_back(self, failure: Failure) -> bool:
        """To the last mark before the first of these failures, or to the prompt."""
        if self._rollbacks == _MAX_ROLLBACKS:
            return False
        context, first = self._context, self._failed_steps[failure][0]
        earlier_marks = [mark for mark in context.marks if self._start.steps < mark.steps < first]
        mark = earlier_marks[-1] if earlier_marks else self._start
        succeeded_calls = [call for step, call in self._succeeded_calls if step > mark.steps]
        _restore_mark(
            context, mark, f"this failed {_MAX_REPEATS} times: {failure}", succeeded_calls
        )
        # So that another return does not forget this one's note.
        self._start, self._failed_steps, self._succeeded_calls = context.view(), {}, []
        self._rollbacks += 1
        return True


def rewind(context: Context, reason: str) -> bool:
    """A mark that has been returned to is used up, so that asking again goes further back."""
    mark = next((each for each in reversed(context.marks) if each.ids != tuple(context.ids)), None)
    if mark is None:
        return False
    newer = context.unmasked(id for id in context.ids if id > max(mark.ids, default=-1))
    succeeded_ids = {each.call_id for each in newer if each.role == "tool" and each.status == "ok"}
    # Only the names, since the arguments may be the very poison that is being cleared.
    succeeded_calls = [
        call.name for each in newer for call in each.calls if call.id in succeeded_ids
    ]
    _restore_mark(context, mark, reason, succeeded_calls)
    context.marks = tuple(each for each in context.marks if each.steps < mark.steps)
    return True


def _restore_mark(context: Context, mark: View, reason: str, succeeded_calls: list[str]) -> None:
    context.marks = tuple(each for each in context.marks if each.steps <= mark.steps)
    context.restore(mark)
    text = f"Your steps after this point were undone, because {reason}\nTake another way."
    if succeeded_calls:
        calls = "; ".join(shortened(call, 200) for call in succeeded_calls[-_MAX_CALLS_LISTED:])
        text += (
            f"\nThe effects of {len(succeeded_calls)} calls still stand, the last being: {calls}"
        )
    context.add(note(text))
