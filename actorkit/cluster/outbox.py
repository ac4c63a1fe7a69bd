"""Carries tells and signals to the actors of other nodes, through the store.

The sender writes a record and notifies the actor's node. That node delivers the records of each
path in order, and deletes them. It also scans for records, because a notification can be lost.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import anyio

from mailboxes import MailboxFull

from ..base import ActorStopped, DataError, StoreError
from ..codec import Json, fast_dumps, loads
from ..core import DEFAULT_OPTIONS, Inbox, Ref, Runtime, Signal, logger
from ..durable import DurableInbox, Storage, signal_key
from ..journal import Step, stored_with
from ..store import LAST_KEY, Change, Record, kinds
from ..waitgraph import ExternalWait, current_wait_node
from .channel import EnvelopeChannel
from .envelopes import OutboxNotice
from .messages import check_message, decode_message
from .placement import TICK, Placement
from .units import group_of, top_actor_of

# A path with this suffix names the actor's queue of signals, which a full mailbox cannot delay.
SIGNALS = "\x02"

_MAX_QUEUED = 10_000
_COUNT_EVERY = 500  # A sender checks the length of a queue once in this many messages.
_PAGE_SIZE = 200
_MAX_COUNTED_PATHS = 10_000
_PAUSE_AFTER_FAILED_START = 5


class _Waiting(NamedTuple):
    """The units that have records in the outbox, and the unit and path of each queue found."""

    units: set[str]
    paths: list[tuple[str, str]]


class _PathDelivery:
    """Lets only one task at a time deliver the records of a path."""

    def __init__(self) -> None:
        self.lock = anyio.Lock(fast_acquire=True)
        self.is_scheduled = False
        self.background_tasks = 0


class Outbox:
    def __init__(self, storage: Storage, placement: Placement, channel: EnvelopeChannel) -> None:
        self._storage, self._runtime = storage, storage.runtime
        self._placement, self._channel = placement, channel
        self._deliveries: WeakValueDictionary[str, _PathDelivery] = WeakValueDictionary()
        self._sent_since_count = Counter[str]()
        self._microsecond = 0
        self._last_put: dict[str, str] = {}
        """For each unit that may not have received all our tells yet, the key of the last tell."""
        self._gains = self._gains_scanned = 0
        placement.on_gain = self._on_units_gained

    def may_hold_tells(self, unit: str | None) -> bool:
        """Whether a sender on this node may have a tell to the unit, which no ask may overtake."""
        return unit is not None and (unit in self._last_put or self._gains != self._gains_scanned)

    def is_delivering(self, path: str) -> bool:
        """Whether this node has learnt of records for the path, and is still delivering them."""
        return (
            delivery := self._deliveries.get(path)
        ) is not None and delivery.background_tasks > 0

    def is_busy(self) -> bool:
        return any(each.is_scheduled or each.lock.locked() for each in self._deliveries.values())

    async def put(
        self, unit: str, path: str, fields: Json, step: Step | None, others: Sequence[Change] = ()
    ) -> None:
        """Store a message or a signal, in one transaction with the step and the other changes."""
        path += SIGNALS * ("signal" in fields)
        await self._wait_for_room(unit, path)
        self._microsecond = max(self._microsecond + 1, int(self._runtime.now() * 1e6))
        key = f"{path}\x01{self._microsecond:014x}{self._channel.name}"
        changes = [*others, Record(kinds.POST, unit, key, fast_dumps(fields), due=0)]
        if step is not None and step.journal.running:
            step.value = None
            await step.journal.write(changes, begun=step).wait()
        elif others:
            await self._storage.writer.write(changes).wait()
        else:
            with anyio.CancelScope(shield=True):  # Sending needs no lease.
                await self._storage.session.commit(changes)
        self._last_put[unit] = key
        if (owner := self._placement.owner_of(unit)) is not None:
            self._channel.to_node(owner, OutboxNotice(path))

    def deliver_soon(self, unit: str, path: str) -> None:
        delivery = self._deliveries.setdefault(path, _PathDelivery())
        if not delivery.is_scheduled and unit in self._placement.held:
            delivery.is_scheduled = True
            delivery.background_tasks += 1
            self._runtime.start_soon(partial(self._deliver_in_background, unit, path, delivery))

    async def deliver(self, unit: str, path: str) -> None:
        """Deliver every record that is stored so far. Raises if the actor cannot accept one."""
        delivery = self._deliveries.setdefault(path, _PathDelivery())
        async with delivery.lock:
            delivery.is_scheduled = False
            while await self._deliver_page(unit, path):
                pass

    async def _deliver_page(self, unit: str, path: str) -> bool:
        """Returns whether there may be more."""
        actor, erasures = path.removesuffix(SIGNALS), self._storage.erasures
        await erasures.wait_for(actor)
        begun = erasures.begun
        page = await self._read(unit, path, _PAGE_SIZE)
        for record in page:
            # After an erasure has begun, the page may hold messages that have been deleted.
            if erasures.begun != begun:
                return True
            inbox = await activate_inbox(self._placement, self._runtime, unit, actor)
            if erasures.begun != begun:
                return True
            await self._deliver_record(inbox, actor, record)
        return len(page) == _PAGE_SIZE

    async def scan(self) -> None:
        """Find the records whose notification was lost, or that the previous owner left."""
        last_put, gains = dict(self._last_put), self._gains
        waiting = await self._find_waiting(in_all_units=gains != self._gains_scanned)
        for unit, path in waiting.paths:
            self.deliver_soon(unit, path)
        for unit, key in last_put.items():
            if unit not in waiting.units and self._last_put.get(unit) == key:
                del self._last_put[unit]
        if gains != self._gains_scanned:
            self._last_put = dict.fromkeys(waiting.units, "") | self._last_put
            self._gains_scanned = gains

    async def _find_waiting(self, *, in_all_units: bool) -> _Waiting:
        """Look at least in the units that this node holds or has sent to."""
        session = self._storage.session
        if not await session.soonest(kinds.POST, 1):
            return _Waiting(set(), [])
        if not in_all_units:
            units = list(self._placement.held.keys() | self._last_put.keys())
            found = await session.read(kinds.POST, units, limit=_PAGE_SIZE) if units else []
            if len(found) < _PAGE_SIZE:
                return _Waiting({it.kind for it in found}, _paths_in(found))
        # Skip through each unit's queues, because one long queue must not hide the others.
        waiting = _Waiting(set(await session.kinds(kinds.POST)), [])
        for unit in sorted(waiting.units & self._placement.held.keys()):
            first = ""
            while page := await session.read(kinds.POST, [unit], first, limit=_PAGE_SIZE):
                waiting.paths.extend(_paths_in(page))
                first = _key_range(_path_of(page[-1]))[1]
        return waiting

    def _on_units_gained(self) -> None:
        # The actors that have moved here may have sent tells to any unit from their previous node.
        self._gains += 1

    async def _read(self, unit: str, path: str, limit: int) -> list[Record]:
        return await self._storage.session.read(kinds.POST, [unit], *_key_range(path), limit=limit)

    async def _wait_for_room(self, unit: str, path: str) -> None:
        if len(self._sent_since_count) > _MAX_COUNTED_PATHS:
            self._sent_since_count.clear()
        while self._sent_since_count[path] >= _COUNT_EVERY:
            if len(await self._read(unit, path, _MAX_QUEUED)) < _MAX_QUEUED:
                del self._sent_since_count[path]
                break
            text = f"waits for room in the mailbox of {path}"
            with ExternalWait(current_wait_node(), {}, text, tuple, breakable=False):
                await anyio.sleep(4 * TICK)
        self._sent_since_count[path] += 1

    async def _deliver_in_background(self, unit: str, path: str, delivery: _PathDelivery) -> None:
        try:
            await self.deliver(unit, path)
        except Exception as error:
            if not isinstance(error, ActorStopped | StoreError | MailboxFull):
                logger.debug("%s cannot take its post: %r", path, error)
                # The pause keeps a failing start from being logged at every tick.
                delivery.is_scheduled = True
                with anyio.move_on_after(_PAUSE_AFTER_FAILED_START):
                    await self._runtime.ending.changed()
        delivery.is_scheduled = False
        delivery.background_tasks -= 1

    async def _deliver_record(self, inbox: Inbox | None, path: str, record: Record) -> None:
        deletion, fields = kinds.delete_one(*record[:3]), None
        try:
            fields = loads(record.data)
            if inbox is None:
                raise DataError(f"{path} has stopped, or was never started")
            await self._put_in_inbox(inbox, fields, deletion)
        except (ValueError, TypeError, LookupError, RecursionError) as error:
            self._channel.refuse(error, path, _message_or_placeholder(fields), deletion)
            await self._storage.writer.settled()

    async def _put_in_inbox(self, inbox: Inbox, fields: Json, deletion: Change) -> None:
        if "signal" in fields:
            signal = {it: fields[it] for it in ("signal", "id", "value")}
            if isinstance(inbox, DurableInbox):
                return await inbox.store_signal(signal, [deletion])
            key = signal_key(self._storage.codec, inbox.path, signal)
            value = self._storage.codec.decode(signal["value"], Any, inbox.path)
            await inbox.signal(key, Signal(key[0], object), value, DEFAULT_OPTIONS)
        else:
            message = decode_message(inbox, fields, "handler")
            if inbox.durable and message.options.message_id is None:
                message.options = stored_with(message.options, None, deletion)
                return await inbox.send(message)
            await inbox.send(message)
        await self._storage.writer.write([deletion]).wait()


async def activate_inbox(
    placement: Placement, runtime: Runtime, unit: str, path: str
) -> Inbox | None:
    """Return the actor's inbox, or None if its parent has no such child.

    Use the inbox before the next await, because the actor may then be passivated or moved.
    """
    if (group := placement.groups.get(group_of(unit))) is not None:
        await group.wait_until_ready()
    top = top_actor_of(path, unit)
    inbox: Inbox | None = await Ref(runtime, top)._reach(patience=0)
    if inbox is not None and top != path:
        await inbox.wait_for_descendant(path)
        inbox = runtime.inboxes.get(path)
    if unit not in placement.held:
        raise ActorStopped(f"{path} is moving to another node", path)
    return inbox


def _message_or_placeholder(fields: Json) -> Json:
    try:
        check_message(fields)
    except (DataError, TypeError, AttributeError):
        return {"handler": "", "arguments": {}}
    return fields


def _key_range(path: str) -> tuple[str, str]:
    return f"{path}\x01", f"{path}\x01{LAST_KEY}"


def _paths_in(records: list[Record]) -> list[tuple[str, str]]:
    return list(dict.fromkeys((it.kind, _path_of(it)) for it in records))


def _path_of(record: Record) -> str:
    return record.key.partition("\x01")[0]
