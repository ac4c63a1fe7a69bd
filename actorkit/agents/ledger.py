"""The total usage of each agent.

The total is in the actor's ledger and not in its scratchpad, so a rollback does not lower it.
"""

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
    """Add the usage to the total of the current agent, and of each of its parent agents."""
    counts = usage.input_tokens, usage.output_tokens, usage.cached_tokens, usage.requests
    actor: Any = getattr(current_turn_loop(), "actor", None)
    while hasattr(actor, "_actorkit_parent_agent"):
        turn_loop = actor._actorkit_cell.turn_loop
        turn_loop.committer.write_ledger(_LEDGER_KEY, list(map(add, _counts_of(turn_loop), counts)))
        actor = actor._actorkit_parent_agent
