"""The queue before each stage, and the way into it.

An ordered run is divided into *segments* by the stages that renumber. Within a segment, packets may
overtake each other, and the segment's last link puts them back in order. A *window* limits the
packets in a segment, and so limits how many can be waiting for an earlier packet.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable

from ..waitgraph import current_wait_node
from .buffer import Buffer
from .stage import Packet, Stage

_NO_KEY = object()


class StageLink(Buffer[Packet]):
    def __init__(self, stage: Stage | None, capacity: int, when_empty: str, when_full: str) -> None:
        super().__init__(capacity, when_empty, when_full)
        self._keyed_stage = stage if stage and stage.key else None
        self.unfinished = 0
        """How many packets are in this link, or are being processed by the stage after it."""
        self.window: Buffer[None] | None = None
        """Set if this link ends a segment."""
        self._early: dict[int, Packet] = {}
        self._next_number = 0
        self._busy: Counter[Hashable] = Counter()

    def add(self, packet: Packet) -> bool:
        """Add the packet, and return whether the caller must now wait once for the `consumers`.

        The packet of a waiting producer is already queued beyond the capacity. So no other producer
        can take its place, and a producer is never woken only to wait again.
        """
        self.unfinished += 1
        if self._keyed_stage is not None:
            _set_key(self._keyed_stage, packet)
        if self.window is not None:
            self._add_in_order(packet)
            return False
        self.items.append(packet)
        if self.producers.sleepers:
            self.producers.wake_one()
        return len(self.items) > self._capacity

    def _add_in_order(self, packet: Packet) -> None:
        self._early[packet.number] = packet
        while self._next_number in self._early:
            self.items.append(self._early.pop(self._next_number))
            self.producers.wake_one()
            self._next_number += 1

    def poll(self) -> Packet | None:
        """Remove and return the oldest packet whose key is not busy, if there is one."""
        if self.items and (self._keyed_stage is None or self._choose(self._keyed_stage)):
            return self.take()
        return None

    def _choose(self, stage: Stage) -> bool:
        """Move the oldest packet whose key is not busy to the front, if there is such a packet."""
        for packet in self.items:
            if packet.key is _NO_KEY or self._busy[packet.key] < stage.per_key:
                self._busy[packet.key] += 1
                self.items.remove(packet)
                self.items.appendleft(packet)
                return True
        return False

    def take(self) -> Packet:
        if self.window is not None:
            self.window.take()
        elif self.consumers.sleepers:
            self.consumers.wake_one()
        return self.items.popleft()

    def finish(self, key: Hashable) -> None:
        self.unfinished -= 1
        if self._keyed_stage is not None:
            self._busy[key] -= 1
            if not self._busy[key]:
                del self._busy[key]
            self.producers.wake_one()


def _set_key(stage: Stage, packet: Packet) -> None:
    packet.key = _NO_KEY
    if stage.key is not None and packet.has_value:
        try:
            hash(key := stage.key(packet.value))
            packet.key = key
        except BaseException as error:
            packet.set_result(stage.failure(packet.item, error))


class Outlet:
    """Where the input, or a stage that renumbers, sends its packets."""

    def __init__(self, link: StageLink, window: Buffer[None] | None) -> None:
        self._link, self._window = link, window
        self._count = 0

    async def emit(self, packet: Packet, link: StageLink | None = None) -> None:
        if self._window is not None:
            await self._window.put(None)
            packet.number, self._count = self._count, self._count + 1
        if (link := link or self._link).add(packet):
            await link.consumers.wait(current_wait_node())
