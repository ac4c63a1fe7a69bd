"""This node's lease, and what it knows of the others'.

A node has a record that each of its commits expects, and a beat that it keeps changing. Whoever
sees a beat stand still for its lease deletes both. So no two clocks are ever compared.
"""

from __future__ import annotations

import math
import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import anyio

from ..codec import Json, dumps
from ..core import logger
from ..durable import Storage
from ..store import Change, Conflict, Expect, Record, kinds

_SURE_FOR = 0.9


class Membership:
    def __init__(self, storage: Storage, lease: float) -> None:
        self._storage, self._runtime, self.lease = storage, storage.runtime, lease
        self.name = storage.runtime.id
        self.life = 0
        """The fencing number of this node's lease; 0 while it has none."""
        self.beats: dict[str, Json] = {}
        self._seen: dict[str, tuple[str, float]] = {}
        self._sure_until = self._looked_at = -math.inf
        self._count = 0

    def is_sure(self) -> bool:
        """Whether nobody can have taken its lease."""
        return bool(self.life) and self._runtime.loop.time() < self._sure_until

    def is_alive(self, name: str, life: int) -> bool:
        return name in self.beats and self.beats[name]["life"] == life

    def is_stale(self, name: str) -> bool:
        return bool(self._runtime.loop.time() - self._seen[name][1] > self.beats[name]["lease"] / 2)

    async def commit(self, changes: Sequence[Change]) -> None:
        """Past the writer, so that a long batch cannot cost the lease, nor a conflict the batch."""
        with anyio.CancelScope(shield=True):
            await self._storage.session.commit([self._storage.writer.fence, *changes])

    async def join(self, facts: Json) -> None:
        life, began = await self._storage.next_generation(), self._runtime.loop.time()
        own = Record(kinds.CLUSTER, kinds.NODE, self.name, str(life))
        await self._storage.session.commit([own, self._beat(life, facts)])
        self._storage.writer.fence = Expect(*own[:4])
        self.life, self._sure_until = life, began + _SURE_FOR * self.lease

    async def renew(self, facts: Json) -> None:
        """Raises `Conflict` if the lease is lost."""
        began = self._runtime.loop.time()
        await self.commit([self._beat(self.life, facts)])
        self._sure_until = began + _SURE_FOR * self.lease

    def departure(self, name: str | None = None) -> list[Change]:
        return [
            kinds.delete_one(kinds.CLUSTER, kind, name or self.name)
            for kind in (kinds.NODE, kinds.BEAT)
        ]

    async def take_note(self, records: list[Record]) -> bool:
        """End the leases that have run out, and say whether there were any."""
        now, seen = self._runtime.loop.time(), self._seen
        if now - self._looked_at > self.lease / 2:
            seen = {}  # The store or this node was away, so the others may not be to blame.
        self._looked_at, self.beats = now, {it.key: kinds.parse(it) for it in records}
        self._seen = {
            it.key: old if (old := seen.get(it.key)) and old[0] == it.data else (it.data, now)
            for it in records
        }
        beats = self.beats.items()
        dead = [
            name
            for name, it in beats
            if name != self.name and now - self._seen[name][1] > it["lease"]
        ]
        for name in dead:
            with suppress(Conflict):
                still = (
                    Expect(kinds.CLUSTER, kinds.NODE, name, str(self.beats[name]["life"])),
                    Expect(kinds.CLUSTER, kinds.BEAT, name, self._seen[name][0]),
                )
                await self._storage.session.commit([*still, *self.departure(name)])
                logger.warning(
                    "the node %s has been silent for its lease, and is taken for dead", name
                )
                self._runtime.events.emit("node", "", name=name, outcome="dead")
                del self.beats[name]
        return bool(dead)

    def _beat(self, life: int, facts: dict[str, Any]) -> Record:
        self._count += 1
        own: dict[str, Any] = {
            "life": life,
            "count": self._count,
            "lease": self.lease,
            "time": self._runtime.now(),
        }
        own |= {
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "generation": self._storage.generation,
        }
        return Record(kinds.CLUSTER, kinds.BEAT, self.name, dumps(own | facts))
