"""What each agent has spent. It is kept beside the scratchpad, so no rollback forgets it."""

from __future__ import annotations

from typing import Any

import attrs

from ..core.turns import Turns
from .messages import Usage
from .whereabouts import current_turns

_KEY = "usage"


def usage_of(turns: Turns) -> Usage:
    return Usage(**(turns.ledger or {}).get(_KEY, {}))


def charge(usage: Usage) -> None:
    """To the agent whose turn this is, and to all that it works for."""
    actor: Any = getattr(current_turns(), "actor", None)
    while hasattr(actor, "_actorkit_boss"):
        turns = actor._actorkit_cell.turns
        turns.write_ledger(_KEY, attrs.asdict(usage_of(turns) + usage, recurse=False))
        actor = actor._actorkit_boss
