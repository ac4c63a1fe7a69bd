"""An agent's scratchpad."""

from __future__ import annotations

import attrs

from ...base import stored_as
from ...values import Immutable, Table
from ..messages import Message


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


@stored_as("View")
@attrs.frozen
class View(Immutable):
    """Which messages the model sees, and its notes. A mark is an earlier one."""

    ids: tuple[int, ...] = ()
    masked_below: int = 0
    notes: Notes = attrs.Factory(Notes)
    steps: int = 0
    """How many steps had ever been taken."""


@stored_as("Conversation")
@attrs.define
class Conversation:
    """A message is kept for as long as the view or a mark shows it, and is never changed."""

    messages: Table[int, Message] = attrs.Factory(Table)
    view: View = attrs.Factory(View)
    marks: tuple[View, ...] = attrs.Factory(lambda: (View(),))
    next_id: int = 0
    scale: float = 1.0
    """The provider's count of tokens for each that we estimate."""
    session: str | None = None
    """A prompt from another begins a new conversation."""
