"""The queue before each stage, and the way into it.

An ordered run is divided into *segments* by the stages that renumber. Within a segment, packets may
overtake each other, and the segment's last link puts them back in order. A *window* limits the
packets in a segment, and so limits how many can be waiting for an earlier packet.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable

from .buffer import Buffer, BufferClosed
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

    async def put(self, item: Packet) -> None:
        self.unfinished += 1
        if self._keyed_stage is not None:
            _set_key(self._keyed_stage, item)
        if self.window is None:
            while len(self.items) >= self._capacity:
                await self.consumers.wait()
        elif item.number != self._next_number:
            self._early[item.number] = item
            return
        following: Packet | None = item
        while following is not None:
            self.items.append(following)
            if self.producers.sleepers:
                self.producers.wake_one()
            self._next_number += 1
            following = self._early.pop(self._next_number, None) if self._early else None

    async def get(self) -> Packet:
        """Return the oldest packet whose key is not busy."""
        while True:
            if self.items and (self._keyed_stage is None or self._choose(self._keyed_stage)):
                return self.take()
            if self.is_closed:
                raise BufferClosed
            await self.producers.wait()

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
    if stage.key is not None and (done := packet.done) is not None:
        try:
            hash(key := stage.key(done.value))
            packet.key = key
        except BaseException as error:
            packet.result = stage.failure(done.item, error)


class Outlet:
    """Where the input, or a stage that renumbers, sends its packets."""

    def __init__(self, link: StageLink, window: Buffer[None] | None) -> None:
        self._link, self._window = link, window
        self._count = 0

    async def emit(self, packet: Packet, link: StageLink | None = None) -> None:
        if self._window is not None:
            await self._window.put(None)
            packet.number, self._count = self._count, self._count + 1
        await (link or self._link).put(packet)
