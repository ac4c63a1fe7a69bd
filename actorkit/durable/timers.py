"""The named timers of a durable actor. A timer's next tick is an ordinary stored message.

One transaction replaces a tick by a new setting, or by the tick that follows it. So the store has
exactly one tick for each timer, whenever the process dies.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import anyio

from ..base import Exit, StoreError
from ..codec import Json
from ..core import (
    ActorMessage,
    NamedTimers,
    Replacement,
    cancel_timer,
    describe_timer,
    next_tick_time,
)
from ..journal import changes_of, step_of, stored_with
from ..store import Change, kinds
from .message_records import MessageRecord, handler_for, message_or_failure_from
from .paths import is_called_from
from .stored_message import StoredMessage, stored_message_of

if TYPE_CHECKING:
    from .inbox import DurableInbox


class StoredTimers(NamedTimers):
    _inbox: DurableInbox

    def __init__(self, inbox: DurableInbox) -> None:
        super().__init__(inbox, inbox.runtime)
        self._lock = anyio.Lock(fast_acquire=True)

    async def set(self, message: ActorMessage) -> None:
        inbox = self._inbox
        arguments = inbox.encode_arguments(message)
        with inbox.kept_awake():
            async with self._lock:
                assert message.options.timer is not None
                inbox.delays.revive_timer(message.options.timer)
                name = self._check_room(message)
                # A tick whose turn is just ending is about to be replaced by the next tick.
                while (old := self._stored_tick(name)) is not None and not old.last_write.done:
                    await old.last_write.ended()
                if inbox.closed:
                    raise inbox.runtime.absent(inbox.path)
                await self._replace(name, old, message, arguments)

    def describe(self) -> Iterator[str]:
        yield from super().describe()
        for name, record, handler in self._inbox.delays.dormant.ticks():
            if not name.startswith("$"):
                yield describe_timer(name, handler.name, record.due or record.time, record.every)

    def release(self, message: ActorMessage, exit: Exit) -> None:
        stored = stored_message_of(message)
        super().release(message, exit)
        stored.record.until_exit = None
        stored.record.arguments = self._inbox.encode_arguments(message)
        stored.rewrite()
        self._inbox.reclassify(stored)

    def tick_after(self, stored: StoredMessage) -> StoredMessage | None:
        """Return the tick that must be stored in the transaction that ends this tick's turn.

        A tick whose arguments no longer decode becomes a dead letter, and is the timer's last tick.
        If it stayed in the store, the actor could not start again.
        """
        inbox, record = self._inbox, stored.record
        if record.every is None or stored.has_invalid_arguments:
            return None
        runtime, now = inbox.runtime, inbox.runtime.now()
        began = now - (runtime.loop.time() - inbox.turn_loop.began)
        following = MessageRecord(
            record.handler,
            record.arguments,
            now,
            told=True,
            priority=record.priority,
            due=next_tick_time(record.due or record.time, record.every, began),
            session=stored.message.session,
            timer=record.timer,
            every=record.every,
        )
        # If a condition has raised an error, the message has only a failing copy of the handler.
        handler = handler_for(inbox, record)
        message, is_invalid = message_or_failure_from(inbox, following, handler)
        # The tick begins a new run, which a closing system does not wait for.
        following.run, message.origin = f"{runtime.id}-{message.serial}", None
        tick = StoredMessage(inbox, message, inbox.storage.new_key(), following)
        tick.has_invalid_arguments = is_invalid
        return tick

    def tick_ended(self, stored: StoredMessage, following: StoredMessage | None) -> None:
        """Called when the end of the tick's turn has been stored."""
        self._forget(stored)
        if following is not None:
            following.mark_as_stored()
            self._inbox.register_stored_message(following)
            self.add(following.with_remaining_delay())
            self._inbox.delays.make_dormant(following)

    def _count(self) -> int:
        return len(self.ticks) + len(self._inbox.delays.dormant.place_of_timer)

    def _due_time(self, tick: ActorMessage) -> float:
        record = stored_message_of(tick).record
        return record.due or record.time

    def _stored_tick(self, name: str) -> StoredMessage | None:
        self._inbox.delays.revive_timer(name)
        return None if (tick := self.ticks.get(name)) is None else stored_message_of(tick)

    def _forget(self, stored: StoredMessage) -> None:
        if (name := stored.record.timer) is not None and self.ticks.get(name) is stored.message:
            del self.ticks[name]
        stored.record.timer = stored.record.every = None

    async def _replace(
        self, name: str, old: StoredMessage | None, message: ActorMessage, arguments: Json
    ) -> None:
        inbox, changes = self._inbox, list(changes_of(message.options))
        action = None if old is None else self._action_for(old, message, arguments)
        if old is None or action == "keep":
            if old is not None:
                inbox.delays.make_dormant(old)
            return await self._store(message, arguments, changes, is_ignored=old is not None)
        every = old.record.every
        self._forget(old)
        if action == "remove":
            inbox.remove_queued(old.message)
            changes.append(kinds.delete_one(inbox.path, kinds.MESSAGE, old.key))
            # A running turn needs the alarm, and updates it when it ends.
            if message.handler.function is cancel_timer and inbox.turn_loop.message is None:
                changes += inbox.alarm_changes(without=old)
        else:
            changes += old.changes_to_store()
        try:
            await self._store(message, arguments, changes, is_ignored=False)
        except StoreError:
            if old in inbox.stored_messages and not old.is_ending:
                old.record.timer, old.record.every, self.ticks[name] = name, every, old.message
                if action == "remove":
                    self.add(old.with_remaining_delay())
            raise
        if action == "remove":
            inbox.close_stored_message(old)

    async def _store(
        self, message: ActorMessage, arguments: Json, changes: Sequence[Change], *, is_ignored: bool
    ) -> None:
        """Write the changes, the sender's step and the new tick, if any, in one transaction."""
        inbox, step = self._inbox, step_of(message.options)
        if is_ignored or message.handler.function is cancel_timer:
            return await inbox.write_for_sender(changes, step).wait()
        message.options = stored_with(message.options, step, *changes)
        self.add(message)
        try:
            await inbox.accept(message, arguments)
        except StoreError:
            self._forget(stored_message_of(message))
            raise

    def _action_for(self, old: StoredMessage, new: ActorMessage, arguments: Json) -> Replacement:
        """Add the cases that only a stored tick has to the rule of `_replacement`."""
        inbox, record = self._inbox, old.record
        # A member's lifespan runs at each wake. It must not postpone the tick that woke the member.
        is_waking = (inbox.family or inbox.family_above) and not inbox.node.has_started
        is_unchanged = (
            record.handler == new.handler.stable_name
            and record.every == new.options.every
            and record.until_exit == new.options.until_exit
            and (record.arguments == arguments or record.until_exit is not None)
        )
        if is_waking and is_unchanged and is_called_from(inbox.path):
            return "keep"
        if old.has_run or old.has_begun() or old.known_failure is not None:
            return "detach"
        return self._replacement(old.message, new)
