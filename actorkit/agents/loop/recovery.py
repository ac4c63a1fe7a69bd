"""Returns a conversation to an earlier mark, when a failure repeats or the user asks for it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from ..messages import note, shortened
from .context import Context, View

_MAX_REPEATS = 3
# The marks that a context keeps reach back at least this many steps.
_WITHIN_STEPS = 10
_MAX_ROLLBACKS = 2
_MAX_CALLS_LISTED = 20


class Failure(NamedTuple):
    tool: str
    text: str

    def __str__(self) -> str:
        return f"{self.tool}: {shortened(self.text, 500)}"


class FailureTracker:
    """Counts the recent failures of a run, and rolls the context back when a failure repeats.

    A failure counts once for each step. A successful call of a tool clears that tool's failures.
    """

    def __init__(self, context: Context) -> None:
        self._context, self._start = context, context.view()
        self._failed_steps: dict[Failure, list[int]] = {}
        self._succeeded_calls: list[tuple[int, str]] = []
        self._rollbacks = 0

    def observe(self, failures: Iterable[Failure], successes: dict[str, str]) -> Failure | None:
        """Record the outcomes of a step, and return a failure that has repeated too often, if any.

        `successes` maps the text of each successful call to the name of its tool.
        """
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
            (
                failure
                for failure, steps in self._failed_steps.items()
                if len(steps) >= _MAX_REPEATS
            ),
            None,
        )

    def roll_back(self, failure: Failure) -> bool:
        """Return to the last mark before this failure first happened, or else to the prompt.

        Return False if the run has already been rolled back too often.
        """
        if self._rollbacks == _MAX_ROLLBACKS:
            return False
        context, first = self._context, self._failed_steps[failure][0]
        earlier_marks = [mark for mark in context.marks if self._start.steps < mark.steps < first]
        mark = earlier_marks[-1] if earlier_marks else self._start
        effects = [call for step, call in self._succeeded_calls if step > mark.steps]
        _restore_mark(context, mark, f"this failed {_MAX_REPEATS} times: {failure}", effects)
        # The start moves forward, so that a later rollback keeps the note about this rollback.
        self._start, self._failed_steps, self._succeeded_calls = context.view(), {}, []
        self._rollbacks += 1
        return True


def rewind(context: Context, reason: str) -> bool:
    """Return to the latest mark and remove it, so that the next rewind goes further back."""
    mark = next((each for each in reversed(context.marks) if each.ids != tuple(context.ids)), None)
    if mark is None:
        return False
    newer = context.unmasked(id for id in context.ids if id > max(mark.ids, default=-1))
    succeeded_ids = {each.call_id for each in newer if each.role == "tool" and each.status == "ok"}
    # List only the names, because the arguments may be the harmful text that is being removed.
    effects = [call.name for each in newer for call in each.calls if call.id in succeeded_ids]
    _restore_mark(context, mark, reason, effects)
    context.marks = tuple(each for each in context.marks if each.steps < mark.steps)
    return True


def _restore_mark(context: Context, mark: View, reason: str, effects: list[str]) -> None:
    context.marks = tuple(each for each in context.marks if each.steps <= mark.steps)
    context.restore(mark)
    text = f"Your steps after this point were undone, because {reason}\nTake another way."
    if effects:
        calls = "; ".join(shortened(call, 200) for call in effects[-_MAX_CALLS_LISTED:])
        text += f"\nThe effects of {len(effects)} calls still stand, the last being: {calls}"
    context.add(note(text))
