"""Tells and signals for another node. They are stored by their sender, and taken by their owner."""

from __future__ import annotations

import json
from collections import Counter
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import anyio

from mailboxes import MailboxFull

from ..base import ActorStopped, DataError, StoreError
from ..codec import Json, dumps
from ..core import DEFAULT_OPTIONS, Inbox, Ref, Runtime, Signal, logger
from ..durable import DurableInbox, Storage, signal_key
from ..journal import Step, stored_with
from ..store import LAST_KEY, Change, Record, kinds
from ..waitgraph import ExternalWait, current_wait_node
from . import messages
from .channel import EnvelopeChannel
from .layout import group_of, head_of
from .placement import TICK, Placement

SIGNALS = "\x02"
"""After a path, it names the outbox of its signals, which no full mailbox holds up."""

_MOST_WAITING = 10_000
_COUNT_EVERY = 500
_AT_ONCE = 200
_PATHS_REMEMBERED = 10_000
_AFTER_A_FAILED_START = 5


class _Round:
    """One path's deliveries are made in turn."""

    def __init__(self) -> None:
        self.lock = anyio.Lock(fast_acquire=True)
        self.is_due = False


class Outbox:
    def __init__(self, storage: Storage, placement: Placement, channel: EnvelopeChannel) -> None:
        self._storage, self._runtime = storage, storage.runtime
        self._placement, self._channel = placement, channel
        self._rounds: WeakValueDictionary[str, _Round] = WeakValueDictionary()
        self._counts = Counter[str]()
        self._microsecond = 0
        self.may_have_some: dict[str, object] = {}
        """The units whose outbox a sender on this node must not overtake: it may be its own."""
        placement.on_gain = self._senders_have_come

    def is_busy(self) -> bool:
        return any(each.is_due or each.lock.locked() for each in self._rounds.values())

    async def leave(self, unit: str, path: str, fields: Json, step: Step | None) -> None:
        path += SIGNALS * ("signal" in fields)
        await self._wait_for_room(unit, path)
        self._microsecond = max(self._microsecond + 1, int(self._runtime.now() * 1e6))
        key = f"{path}\x01{self._microsecond:014x}{self._channel.name}"
        changes = [Record(kinds.POST, unit, key, dumps(fields), due=0)]
        if step is not None and step.journal.running:
            step.value = None
            await step.journal.write(changes, begun=step).wait()
        else:
            with anyio.CancelScope(shield=True):  # It takes no lease to send.
                await self._storage.session.commit(changes)
        self.may_have_some[unit] = self._microsecond
        if (owner := self._placement.owner_of(unit)) is not None:
            self._channel.to_node(owner, {"verb": "post", "path": path})

    def deliver_soon(self, unit: str, path: str) -> None:
        round = self._rounds.setdefault(path, _Round())
        if not round.is_due and unit in self._placement.held:
            round.is_due = True
            self._runtime.start_soon(partial(self._deliver_by_itself, unit, path, round))

    async def deliver(self, unit: str, path: str) -> None:
        """All that was left before this call. Raises if the actor cannot take it now."""
        round = self._rounds.setdefault(path, _Round())
        async with round.lock:
            round.is_due = False
            while await self._deliver_page(unit, path):
                pass

    async def _deliver_page(self, unit: str, path: str) -> bool:
        """Returns whether there may be more."""
        actor, erasures = path.removesuffix(SIGNALS), self._storage.erasures
        await erasures.wait_for(actor)
        begun = erasures.begun
        page = await self._read(unit, path, _AT_ONCE)
        for record in page:
            # After an erasure has begun, the page may hold messages that have been deleted.
            if erasures.begun != begun:
                return True
            inbox = await reach(self._placement, self._runtime, unit, actor)
            if erasures.begun != begun:
                return True
            await self._deliver(inbox, actor, record)
        return len(page) == _AT_ONCE

    async def look(self) -> None:
        """For what a lost notification, or the last owner, has left."""
        session, units = self._storage.session, list(self._placement.held)
        before = dict(self.may_have_some)
        found = await session.read(kinds.POST, units, limit=_AT_ONCE) if units else []
        if not found:
            self.may_have_some = {
                unit: it for unit, it in self.may_have_some.items() if before.get(unit) != it
            }
        if len(found) == _AT_ONCE:  # One long queue must not hide the others.
            found = []
            for unit in units:
                first = ""
                while page := await session.read(kinds.POST, [unit], first, limit=_AT_ONCE):
                    found += page
                    first = _ends_of(_path_of(page[-1]))[1]
        for unit, path in dict.fromkeys((it.kind, _path_of(it)) for it in found):
            self.deliver_soon(unit, path)

    def _senders_have_come(self) -> None:
        self.may_have_some = dict.fromkeys(self._placement.held, object())

    async def _read(self, unit: str, path: str, limit: int) -> list[Record]:
        return await self._storage.session.read(kinds.POST, [unit], *_ends_of(path), limit=limit)

    async def _wait_for_room(self, unit: str, path: str) -> None:
        if len(self._counts) > _PATHS_REMEMBERED:
            self._counts.clear()
        while self._counts[path] >= _COUNT_EVERY:
            if len(await self._read(unit, path, _MOST_WAITING)) < _MOST_WAITING:
                del self._counts[path]
                break
            text = f"waits for room in the mailbox of {path}"
            with ExternalWait(current_wait_node(), {}, text, tuple, breakable=False):
                await anyio.sleep(4 * TICK)
        self._counts[path] += 1

    async def _deliver_by_itself(self, unit: str, path: str, round: _Round) -> None:
        try:
            await self.deliver(unit, path)
        except Exception as error:
            if not isinstance(error, ActorStopped | StoreError | MailboxFull):
                logger.debug("%s cannot take its post: %r", path, error)
                round.is_due = True  # Its failure to start is logged, and not at every tick.
                with anyio.move_on_after(_AFTER_A_FAILED_START):
                    await self._runtime.ending.changed()
        round.is_due = False

    async def _deliver(self, inbox: Inbox | None, path: str, record: Record) -> None:
        taken, fields = kinds.delete_one(*record[:3]), None
        try:
            fields = json.loads(record.data)
            if inbox is None:
                raise DataError(f"{path} has stopped, or was never started")
            await self._hand_to(inbox, fields, taken)
        except (ValueError, TypeError, LookupError, RecursionError) as error:
            self._channel.refuse(error, path, _if_sound(fields), taken)
            await self._storage.writer.settled()

    async def _hand_to(self, inbox: Inbox, fields: Json, taken: Change) -> None:
        if "signal" in fields:
            codec, signal = (
                self._storage.codec,
                {it: fields[it] for it in ("signal", "id", "value")},
            )
            if isinstance(inbox, DurableInbox):
                return await inbox.store_signal(signal, [taken])
            key, value = (
                signal_key(codec, inbox.path, signal),
                codec.decode(signal["value"], Any, inbox.path),
            )
            await inbox.signal(key, Signal(key[0], object), value, DEFAULT_OPTIONS)
        else:
            message = messages.read(inbox, fields, "handler")
            if inbox.durable and message.options.message_id is None:
                message.options = stored_with(message.options, None, taken)
                return await inbox.send(message)
            await inbox.send(message)
        await self._storage.writer.write([taken]).wait()


async def reach(placement: Placement, runtime: Runtime, unit: str, path: str) -> Inbox | None:
    """None for a child that its parent has not got. Use it before the next await."""
    if (group := placement.groups.get(group_of(unit))) is not None:
        await group.ready()
    top = head_of(path, unit)
    inbox: Inbox | None = await Ref(runtime, top)._reach(patience=0)
    if inbox is not None and top != path:
        await inbox.wait_for_descendant(path)
        inbox = runtime.inboxes.get(path)
    if unit not in placement.held:
        raise ActorStopped(f"{path} is moving to another node", path)
    return inbox


def _if_sound(fields: Json) -> Json:
    try:
        messages.check(fields)
    except (DataError, TypeError, AttributeError):
        return {"handler": "", "arguments": {}}
    return fields


def _ends_of(path: str) -> tuple[str, str]:
    return f"{path}\x01", f"{path}\x01{LAST_KEY}"


def _path_of(record: Record) -> str:
    return record.key.partition("\x01")[0]
