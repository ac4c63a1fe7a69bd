"""Finding the journal of a turn."""

from __future__ import annotations

from ..core import TurnLoop, current_turn_loop
from .journal import Journal


def journal_of(turn_loop: TurnLoop | None) -> Journal | None:
    """The journal of the actor's turn, if the actor is durable and its handler is running."""
    log = None if turn_loop is None else turn_loop.committer.effect_log
    return log if isinstance(log, Journal) else None


def current_journal() -> Journal | None:
    """The journal of the durable turn that the caller is part of."""
    return journal_of(current_turn_loop())


def will_run_again(turn_loop: TurnLoop | None) -> bool:
    """Whether a durable turn is being cancelled by a stop or by a failure of the store."""
    journal = journal_of(turn_loop)
    return journal is not None and (journal.turn_loop.ending or journal.control.is_held_back())
