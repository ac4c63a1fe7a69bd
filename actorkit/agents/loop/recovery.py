"""Going back to a mark, when a run keeps failing in one way or a user asks."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from ..messages import note, shortened
from .context import Context
from .conversation import View

_REPEATS = 3
_WITHIN_STEPS = 10
"""The marks that are kept reach back at least so far."""
_MOST_RETURNS = 2
_CALLS_LISTED = 20


class Failure(NamedTuple):
    tool: str
    text: str

    def __str__(self) -> str:
        return f"{self.tool}: {shortened(self.text, 500)}"


class Recovery:
    """Counts a run's recent failures, once for each step. A tool's success clears its own."""

    def __init__(self, context: Context) -> None:
        self._context, self._start = context, context.view()
        self._steps_with: dict[Failure, list[int]] = {}
        self._done: list[tuple[int, str]] = []
        self._returns = 0

    def observe(self, failures: Iterable[Failure], successes: dict[str, str]) -> Failure | None:
        """`successes` maps each call, as text, to its tool. Returns a failure that is repeated."""
        step, tools = self._context.steps, set(successes.values())
        self._done += [(step, call) for call in successes]
        self._steps_with = {
            one: recent
            for one, steps in self._steps_with.items()
            if one.tool not in tools
            and (recent := [it for it in steps if it > step - _WITHIN_STEPS])
        }
        for failure in dict.fromkeys(failures):
            self._steps_with.setdefault(failure, []).append(step)
        return next((one for one, it in self._steps_with.items() if len(it) >= _REPEATS), None)

    def go_back(self, failure: Failure) -> bool:
        """To the last mark before the first of these failures, or to the prompt."""
        if self._returns == _MOST_RETURNS:
            return False
        context, first = self._context, self._steps_with[failure][0]
        good = [mark for mark in context.marks if self._start.steps < mark.steps < first]
        mark = good[-1] if good else self._start
        done = [call for step, call in self._done if step > mark.steps]
        _return_to(context, mark, f"this failed {_REPEATS} times: {failure}", done)
        # So that another return does not forget this one's note.
        self._start, self._steps_with, self._done = context.view(), {}, []
        self._returns += 1
        return True


def rewind(context: Context, reason: str) -> bool:
    """A mark that has been returned to is used up, so that asking again goes further back."""
    mark = next((each for each in reversed(context.marks) if each.ids != tuple(context.ids)), None)
    if mark is None:
        return False
    newer = context.unmasked(id for id in context.ids if id > max(mark.ids, default=-1))
    succeeded = {each.call_id for each in newer if each.role == "tool" and each.status == "ok"}
    # Only the names, since the arguments may be the very poison that is being cleared.
    done = [call.name for each in newer for call in each.calls if call.id in succeeded]
    _return_to(context, mark, reason, done)
    context.marks = tuple(each for each in context.marks if each.steps < mark.steps)
    return True


def _return_to(context: Context, mark: View, reason: str, done: list[str]) -> None:
    context.marks = tuple(each for each in context.marks if each.steps <= mark.steps)
    context.go_to(mark)
    text = f"Your steps after this point were undone, because {reason}\nTake another way."
    if done:
        calls = "; ".join(shortened(call, 200) for call in done[-_CALLS_LISTED:])
        text += f"\nThe effects of {len(done)} calls still stand, the last being: {calls}"
    context.add(note(text))
