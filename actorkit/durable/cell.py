"""A durable actor as a supervised child: its first life begins by reading the store."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from supervisors.life import Life

from ..base import DataError, StoreError
from ..core.blueprint import Blueprint, scratchpad_type_of
from ..core.cell import Cell
from ..core.checkpoints import Checkpoints
from ..core.family import key_for
from . import kinds
from .signals import StoredSignal, signal_key
from .state import State
from .store import Record
from .ticket import Ticket, message_from
from .turns import DurableTurns


class DurableCell(Cell):
    __slots__ = ()

    turns_class = DurableTurns
    turns: DurableTurns

    def prepare(self, life: Life) -> None:
        if self.established:
            super().prepare(life)
        else:
            self._make_actor()
            self.turns.inbox.storage.running.add(self.path)

    async def run(self, life: Life) -> None:
        if not self.established:
            with kinds.reading(self.path):
                await self._resume()
        await super().run(life)

    def on_gone(self) -> None:
        super().on_gone()
        inbox = self.turns.inbox
        if self.parent is not None:  # One that was refused for its name never had the path.
            inbox.storage.running.discard(self.path)
        if inbox.family is not None:
            inbox.family.member_gone(inbox)
        elif inbox.above is not None:
            inbox.above.child_gone(inbox)

    def _make_actor(self) -> Blueprint:
        blueprint, actor = super()._make_actor(), self.turns.actor
        if self.turns.inbox.family is not None:
            if hasattr(actor, "key"):
                raise TypeError(f"{self.path}: a member's key is set for it: rename your `key`")
            actor.key = key_for(self.name)
        return blueprint

    def _become_ready(self, life: Life) -> None:
        super()._become_ready(life)
        self.turns.inbox.notify()

    async def _lifespan_entered(self) -> None:
        await super()._lifespan_entered()
        turns = self.turns
        turns.unsaved = turns.unsaved or turns.actor._actorkit_blueprint.has_lifespan
        # A member that is only looked at leaves nothing in the store.
        if turns.unsaved and turns.inbox.family is None:
            with suppress(StoreError, DataError):  # Its next turn tries again, and reports it.
                await turns.save_checkpoint()

    async def _resume(self) -> None:
        """Nothing is changed, in memory or in the store, until all of it has been read."""
        turns, inbox, actor = self.turns, self.turns.inbox, self.turns.actor
        storage, blueprint = inbox.storage, actor._actorkit_blueprint
        await storage.writer.settled()
        records = await storage.session.read(self.path, kinds.OF_AN_ACTOR)
        turns.state = State(storage.codec, self.path, scratchpad_type_of(actor), blueprint.version)
        if (loaded := turns.state.resume(records, actor.upgrade)) is not None:
            actor.scratchpad = loaded.scratchpad
        turns.checkpoints = Checkpoints(self.path, actor.scratchpad, turns.state.id)
        if loaded is None or loaded.is_new:
            turns.state.amendment(actor.scratchpad)  # Refuses now what no turn could commit.
            turns.unsaved = True
        signals = [
            (signal_key(storage.codec, self.path, fields), StoredSignal(key, fields["value"]))
            for key, fields in _parsed(records, kinds.SIGNAL)
        ]
        messages = [
            (message_from(inbox, fields), key, fields)
            for key, fields in _parsed(records, kinds.MESSAGE)
        ]
        steps = _parsed(records, kinds.STEP)
        turns.ledger = dict(_parsed(records, kinds.LEDGER)) or None
        if self.leaving:
            return
        for signal in signals:
            inbox.signals.keep(*signal)
        self._queue([inbox.open_ticket(*message) for message in messages], steps)
        self._open_inbox()
        if inbox.family is not None:
            inbox.family.member_opened(inbox)
        # A signal that was left in time must arrive before a re-run finds its timeout passed.
        await storage.requests.deliver_to(inbox)

    def _queue(self, tickets: list[Ticket], steps: list[tuple[str, Any]]) -> None:
        inbox = self.turns.inbox
        by_turn = {ticket.turn: ticket for ticket in tickets}
        for key, fields in steps:
            turn, _, id = key.partition("/")
            if turn in by_turn:
                by_turn[turn].journal.restore(id, fields, written=True)
        timed = sorted((one for one in tickets if "due" in one.fields), key=_arrival)
        plain = (one for one in tickets if "due" not in one.fields)
        for ticket in heapq.merge(plain, timed, key=_arrival):
            ticket.was_stored()
            inbox.queue_again(ticket.message, first=ticket.has_begun())
        head = next(inbox.mailbox.queued(), None)
        for ticket in tickets:
            is_old = not inbox.storage.is_from_this_system(ticket.key)
            ticket.suspect = is_old and (
                ticket.message is head or bool(ticket.fields.get("deaths"))
            )


def _parsed(records: Sequence[Record], kind: str) -> list[tuple[str, Any]]:
    return [(record.key, kinds.parse(record)) for record in records if record.kind == kind]


def _arrival(ticket: Ticket) -> float:
    time: float = ticket.fields.get("due", ticket.fields["time"])
    return time
