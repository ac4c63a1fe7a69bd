from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal

import attrs

from ...base import stored_as
from ...values import Immutable
from ..errors import ToolError
from .actions import Action, Toolset, built_in

if TYPE_CHECKING:
    from ..agent import Agent
    from ..loop.calls import Call

# They are repeated after each summary, so they must leave room for the work.
_SHARE_OF_THE_WINDOW = 0.15


@stored_as("Notes")
@attrs.frozen
class Notes(Immutable):
    plan: tuple[str, ...] = ()
    findings: tuple[str, ...] = ()
    progress: tuple[str, ...] = ()

    def __str__(self) -> str:
        return "\n".join(
            f"{title.capitalize()}:\n" + "\n".join(f"- {line}" for line in lines)
            for title, lines in attrs.asdict(self).items()
            if lines
        )


class Notebook(Toolset):
    """Tools to keep a plan, findings and progress notes, which outlast every summary."""

    def _actions(self, agent: Agent[Any]) -> Iterable[Action]:
        return [built_in(each, "local") for each in (_set_plan, _add_note, _read_notes)]


async def _set_plan(call: Call, steps: list[str]) -> str:
    """Replace your plan."""
    return _keep(call, plan=tuple(steps))


async def _add_note(
    call: Call, kind: Literal["findings", "progress"], text: str, replace_all: bool = False
) -> str:
    """Keep a note. Notes stay when old results are dropped."""
    earlier = () if replace_all else getattr(call.run.context.notes, kind)
    return _keep(call, **{kind: (*earlier, text)})


async def _read_notes(call: Call) -> str:
    """Read your plan and notes."""
    return str(call.run.context.notes) or "There are none yet."


def _keep(call: Call, **changes: tuple[str, ...]) -> str:
    context = call.run.context
    notes = attrs.evolve(context.notes, **changes)
    if context.estimate(str(notes)) > context.window * _SHARE_OF_THE_WINDOW:
        raise ToolError("Your notes are full. Write shorter ones, with replace_all.")
    context.notes = notes
    return "Kept."
