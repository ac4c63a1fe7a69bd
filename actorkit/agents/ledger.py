"""What each agent has spent. It is kept beside the scratchpad, so no rollback forgets it."""

from __future__ import annotations

from operator import add
from typing import Any

from ..core import TurnLoop, current_turn_loop
from .messages import Usage

_LEDGER_KEY = "usage"


def usage_of(turn_loop: TurnLoop) -> Usage:
    return Usage(*_counts_of(turn_loop))


def _counts_of(turn_loop: TurnLoop) -> list[int]:
    counts: list[int] = (turn_loop.ledger or {}).get(_LEDGER_KEY, [0, 0, 0, 0])
    return counts


def charge(usage: Usage) -> None:
    """To the agent whose turn this is, and to all that it works for."""
    counts = usage.input_tokens, usage.output_tokens, usage.cached_tokens, usage.requests
    actor: Any = getattr(current_turn_loop(), "actor", None)
    while hasattr(actor, "_actorkit_boss"):
        turn_loop = actor._actorkit_cell.turn_loop
        turn_loop.committer.write_ledger(_LEDGER_KEY, list(map(add, _counts_of(turn_loop), counts)))
        actor = actor._actorkit_boss
