"""A durable actor as a supervised child: its first life begins by reading the store."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from supervisors.life import Life

from ..base import DataError, StoreError
from ..core.cell import Cell
from ..core.checkpoints import Checkpoints
from ..core.class_info import ActorClassInfo, scratchpad_type_of
from ..core.family import key_for
from . import kinds
from .signals import StoredSignal, signal_key
from .store import Record
from .stored_message import StoredMessage, message_from
from .stored_scratchpad import StoredScratchpad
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

    def _make_actor(self) -> ActorClassInfo:
        class_info, actor = super()._make_actor(), self.turns.actor
        if self.turns.inbox.family is not None:
            if hasattr(actor, "key"):
                raise TypeError(f"{self.path}: a member's key is set for it: rename your `key`")
            actor.key = key_for(self.name)
        return class_info

    def _become_ready(self, life: Life) -> None:
        super()._become_ready(life)
        self.turns.inbox.notify()

    async def _lifespan_entered(self) -> None:
        await super()._lifespan_entered()
        turns = self.turns
        turns.unsaved = turns.unsaved or turns.actor._actorkit_class_info.has_lifespan
        # A member that is only looked at leaves nothing in the store.
        if turns.unsaved and turns.inbox.family is None:
            with suppress(StoreError, DataError):  # Its next turn tries again, and reports it.
                await turns.save_checkpoint()

    async def _resume(self) -> None:
        """Nothing is changed, in memory or in the store, until all of it has been read."""
        turns, inbox, actor = self.turns, self.turns.inbox, self.turns.actor
        storage, class_info = inbox.storage, actor._actorkit_class_info
        await storage.writer.settled()
        records = await storage.session.read(self.path, kinds.OF_AN_ACTOR)
        turns.state = StoredScratchpad(
            storage.codec, self.path, scratchpad_type_of(actor), class_info.version
        )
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
        self._queue([inbox.open_stored_message(*message) for message in messages], steps)
        self._open_inbox()
        if inbox.family is not None:
            inbox.family.member_opened(inbox)
        # A signal that was left in time must arrive before a re-run finds its timeout passed.
        await storage.requests.deliver_to(inbox)

    def _queue(self, stored_messages: list[StoredMessage], steps: list[tuple[str, Any]]) -> None:
        inbox = self.turns.inbox
        by_turn = {stored_message.turn: stored_message for stored_message in stored_messages}
        for key, fields in steps:
            turn, _, id = key.partition("/")
            if turn in by_turn:
                by_turn[turn].journal.restore(id, fields, written=True)
        timed = sorted((one for one in stored_messages if "due" in one.fields), key=_arrival)
        plain = (one for one in stored_messages if "due" not in one.fields)
        for stored_message in heapq.merge(plain, timed, key=_arrival):
            stored_message.was_stored()
            inbox.queue_again(stored_message.message, first=stored_message.has_begun())
        head = next(inbox.mailbox.queued(), None)
        for stored_message in stored_messages:
            is_old = not inbox.storage.is_from_this_system(stored_message.key)
            stored_message.suspect = is_old and (
                stored_message.message is head or bool(stored_message.fields.get("deaths"))
            )


def _parsed(records: Sequence[Record], kind: str) -> list[tuple[str, Any]]:
    return [(record.key, kinds.parse(record)) for record in records if record.kind == kind]


def _arrival(stored_message: StoredMessage) -> float:
    time: float = stored_message.fields.get("due", stored_message.fields["time"])
    return time
