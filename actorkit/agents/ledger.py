"""What each agent has spent. It is kept beside the scratchpad, so no rollback forgets it."""

from __future__ import annotations

from operator import add
from typing import Any

from ..core.turns import Turns
from .current import current_turns
from .messages import Usage

_KEY = "usage"


def usage_of(turns: Turns) -> Usage:
    return Usage(*_counts_of(turns))


def _counts_of(turns: Turns) -> list[int]:
    counts: list[int] = (turns.ledger or {}).get(_KEY, [0, 0, 0, 0])
    return counts


def charge(usage: Usage) -> None:
    """To the agent whose turn this is, and to all that it works for."""
    counts = usage.input_tokens, usage.output_tokens, usage.cached_tokens, usage.requests
    actor: Any = getattr(current_turns(), "actor", None)
    while hasattr(actor, "_actorkit_boss"):
        turns = actor._actorkit_cell.turns
        turns.write_ledger(_KEY, list(map(add, _counts_of(turns), counts)))
        actor = actor._actorkit_boss
