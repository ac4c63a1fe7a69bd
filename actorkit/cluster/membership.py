"""This node's lease, and its view of the other nodes' leases.

Each node has two records. Every commit of the node expects its `node` record, and the node keeps
rewriting its heartbeat. A node that sees another node's heartbeat stay the same for a whole lease
deletes both records. The clocks of two nodes are therefore never compared.
"""

from __future__ import annotations

import math
import os
import socket
from collections.abc import Sequence
from contextlib import suppress

import anyio
import attrs

from ..codec import dumps
from ..core import logger
from ..durable import DEFAULT_SHARDS, Storage
from ..store import Change, Conflict, Expect, JsonRecord, Record, kinds, stored_under
from .units import GroupKind

# A node relies on its lease for only this part of the lease's length.
_SAFE_FRACTION = 0.9


@attrs.frozen
class NodeStatus:
    """What a node announces in its heartbeat. It announces each change at once."""

    offers: dict[str, GroupKind]
    shards: dict[str, int]
    leaving: bool
    moves: int


@attrs.define(eq=False)
class NodeHeartbeat(JsonRecord):
    epoch: int = attrs.field(metadata=stored_under("life"))
    count: int  # Makes each heartbeat differ from the previous heartbeat.
    lease: float
    time: float
    host: str
    pid: int
    generation: int
    offers: dict[str, GroupKind]  # The groups and pools that the node can run, by path.
    leaving: bool
    shards: dict[str, int] = attrs.Factory(dict)  # The number of shards of each offered family.
    moves: int = 0  # Grows whenever the node has taken or given up units.

    def shards_of(self, family: str) -> int:
        """A store may still hold the last heartbeat of a version that announced no number."""
        return self.shards.get(family, DEFAULT_SHARDS)


def heartbeats_in(records: list[Record]) -> dict[str, NodeHeartbeat]:
    return {it.key: NodeHeartbeat.from_json(kinds.parse(it)) for it in records}


class Membership:
    def __init__(self, storage: Storage, lease: float) -> None:
        self._storage, self._runtime, self.lease = storage, storage.runtime, lease
        self.name = storage.runtime.id
        self.epoch = 0  # The fencing number of this node's lease, or 0 while it has no lease.
        self.heartbeats: dict[str, NodeHeartbeat] = {}
        # For each node, the text of its heartbeat and when that text was first seen.
        self._seen: dict[str, tuple[str, float]] = {}
        self._safe_until = self._observed_at = -math.inf
        self._count = 0

    def is_lease_safe(self) -> bool:
        """Whether it is too early for another node to have ended this node's lease."""
        return bool(self.epoch) and self._runtime.loop.time() < self._safe_until

    def is_alive(self, name: str, epoch: int) -> bool:
        return name in self.heartbeats and self.heartbeats[name].epoch == epoch

    def is_stale(self, name: str) -> bool:
        return self._age_of(name, self._runtime.loop.time()) > self.heartbeats[name].lease / 2

    def others_offering(self, path: str) -> list[str]:
        """The other nodes that can run the group or pool, and are not leaving."""
        return [
            name
            for name, it in self.heartbeats.items()
            if name != self.name and path in it.offers and not it.leaving
        ]

    async def commit(self, changes: Sequence[Change]) -> None:
        """Bypass the writer, so that a long batch cannot delay a renewal nor a conflict a batch."""
        with anyio.CancelScope(shield=True):
            await self._storage.session.commit([self._storage.writer.fence, *changes])

    async def join(self, status: NodeStatus) -> None:
        epoch, began = await self._storage.next_generation(), self._runtime.loop.time()
        own = Record(kinds.CLUSTER, kinds.NODE, self.name, str(epoch))
        await self._storage.session.commit([own, self._heartbeat(epoch, status)])
        self._storage.writer.fence = Expect(*own[:4])
        self.epoch, self._safe_until = epoch, began + _SAFE_FRACTION * self.lease

    async def renew(self, status: NodeStatus) -> None:
        """Raises `Conflict` if the lease is lost."""
        began = self._runtime.loop.time()
        await self.commit([self._heartbeat(self.epoch, status)])
        self._safe_until = began + _SAFE_FRACTION * self.lease

    async def observe(self, records: list[Record]) -> bool:
        """Take in the heartbeats, and end the expired leases. Returns whether there were any."""
        now, seen = self._runtime.loop.time(), self._seen
        if now - self._observed_at > self.lease / 2:
            seen = {}  # The store or this node was unavailable, so the others may still be alive.
        self._observed_at, self.heartbeats = now, heartbeats_in(records)
        self._seen = {
            it.key: old if (old := seen.get(it.key)) and old[0] == it.data else (it.data, now)
            for it in records
        }
        dead = [
            name
            for name, it in self.heartbeats.items()
            if name != self.name and self._age_of(name, now) > it.lease
        ]
        for name in dead:
            with suppress(Conflict):
                unchanged = (
                    Expect(kinds.CLUSTER, kinds.NODE, name, str(self.heartbeats[name].epoch)),
                    Expect(kinds.CLUSTER, kinds.BEAT, name, self._seen[name][0]),
                )
                await self._storage.session.commit([*unchanged, *removal_of_node(name)])
                logger.warning(
                    "the node %s has not renewed its lease, so other nodes take over its actors",
                    name,
                )
                self._runtime.events.emit("node", "", name=name, outcome="dead")
                del self.heartbeats[name]
        return bool(dead)

    def _age_of(self, name: str, now: float) -> float:
        return now - self._seen[name][1]

    def _heartbeat(self, epoch: int, status: NodeStatus) -> Record:
        self._count += 1
        heartbeat = NodeHeartbeat(
            epoch=epoch,
            count=self._count,
            lease=self.lease,
            time=self._runtime.now(),
            host=socket.gethostname(),
            pid=os.getpid(),
            generation=self._storage.generation,
            offers=status.offers,
            leaving=status.leaving,
            shards=status.shards,
            moves=status.moves,
        )
        return Record(kinds.CLUSTER, kinds.BEAT, self.name, dumps(heartbeat.to_json()))


def removal_of_node(name: str) -> list[Change]:
    return [kinds.delete_one(kinds.CLUSTER, kind, name) for kind in (kinds.NODE, kinds.BEAT)]
