"""Tools with which a model keeps its plan and its notes.

The docstrings of the three tool functions are sent to the model.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal

import attrs

from ..base_agent import BaseAgent
from ..errors import ToolError
from ..run_state import PendingCall
from .actions import Action, Toolset, builtin_action

# The notes are repeated after each summary, so they must leave room for the rest of the work.
_MAX_WINDOW_SHARE = 0.15


class Notebook(Toolset):
    """Tools with which a model keeps a plan and notes that survive masks and summaries.

    List `Notebook()` in an agent's `tools`. The model then gets `set_plan`, `add_note` and
    `read_notes`. A note is a finding or a report of progress. The plan and the notes may fill 15%
    of the model's window. `Agent.notes` returns them.
    """

    def _actions(self, agent: BaseAgent) -> Iterable[Action]:
        return [builtin_action(each, "local") for each in (_set_plan, _add_note, _read_notes)]


async def _set_plan(call: PendingCall, steps: list[str]) -> str:
    """Replace your plan."""
    return _update_notes(call, plan=tuple(steps))


async def _add_note(
    call: PendingCall, kind: Literal["findings", "progress"], text: str, replace_all: bool = False
) -> str:
    """Keep a note. Notes stay when old results are dropped."""
    earlier = () if replace_all else getattr(call.run.context.notes, kind)
    return _update_notes(call, **{kind: (*earlier, text)})


async def _read_notes(call: PendingCall) -> str:
    """Read your plan and notes."""
    return str(call.run.context.notes) or "There are none yet."


def _update_notes(call: PendingCall, **changes: tuple[str, ...]) -> str:
    context = call.run.context
    notes = attrs.evolve(context.notes, **changes)
    if context.estimate(str(notes)) > context.window * _MAX_WINDOW_SHARE:
        raise ToolError("Your notes are full. Write shorter ones, with replace_all.")
    context.notes = notes
    return "Kept."
