"""What each agent has spent. It is kept beside the scratchpad, so no rollback forgets it."""

from __future__ import annotations

from typing import Any

from ..core.turns import Turns
from .messages import Usage
from .whereabouts import current_turns

_KEY = "usage"


def usage_of(turns: Turns) -> Usage:
    return Usage(*(turns.ledger or {}).get(_KEY, ()))


def charge(usage: Usage) -> None:
    """To the agent whose turn this is, and to all that it works for."""
    actor: Any = getattr(current_turns(), "actor", None)
    while hasattr(actor, "_actorkit_boss"):
        turns = actor._actorkit_cell.turns
        total = usage_of(turns) + usage
        counts = [total.input_tokens, total.output_tokens, total.cached_tokens, total.requests]
        turns.write_ledger(_KEY, counts)
        actor = actor._actorkit_boss
