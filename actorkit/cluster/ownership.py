"""This node's copy of the records that say which node holds each unit.

A family may have thousands of shards, so the records are not read at every tick. Each node counts
its moves in its heartbeat, and the records are read again when a count or the set of nodes has
changed. An outdated copy is safe, because a record is changed only by compare-and-set.
"""

from __future__ import annotations

import json
from contextlib import suppress
from functools import lru_cache

from ..base import StoreError
from ..codec import dumps
from ..durable import Storage
from ..store import Change, Conflict, Expect, Record, kinds
from .membership import Membership, heartbeats_in


class Ownership:
    def __init__(self, storage: Storage, membership: Membership) -> None:
        self._storage, self._membership = storage, membership
        self.moves = 0
        """How many times this node has changed the records, or may have."""
        self._records: dict[str, Record] = {}
        self._version: dict[str, tuple[int, int]] | None = None
        """Each node's epoch and count of moves, when the records were read."""

    def owner_of(self, unit: str) -> str | None:
        """The node that holds the unit, if that node is alive."""
        if (record := self._records.get(unit)) is None:
            return None
        name, epoch = _owner_and_epoch(record.data)
        return name if self._membership.is_alive(name, epoch) else None

    async def read(self) -> tuple[list[Record], list[Record]]:
        """Update the copy if needed, and return the heartbeats and the retirement marks."""
        read = self._storage.session.read
        records = await read(kinds.CLUSTER, [kinds.BEAT, kinds.RETIRED])
        if _version_in(records) != self._version:
            # Read the heartbeats too, or an owner that has just joined would seem to be dead.
            records = await read(kinds.CLUSTER, [kinds.BEAT, kinds.RETIRED, kinds.UNIT])
            self._records = {it.key: it for it in _of_kind(kinds.UNIT, records)}
            self._version = _version_in(records)
        return _of_kind(kinds.BEAT, records), _of_kind(kinds.RETIRED, records)

    async def take(self, units: list[str], fence: int) -> None:
        """Take all the units or none. Raises `Conflict` if the copy is out of date."""
        membership = self._membership
        data = dumps({"node": membership.name, "life": membership.epoch, "fence": fence})
        records = {unit: Record(kinds.CLUSTER, kinds.UNIT, unit, data) for unit in units}
        changes: list[Change] = []
        for unit, record in records.items():
            old = self._records.get(unit)
            changes += [Expect(*record[:3], old.data if old else None), record]
        try:
            await membership.commit(changes)
        except Conflict:
            self._version = None
            raise
        except StoreError:
            self.moves += 1  # The commit may have been made.
            raise
        self.moves += 1
        self._storage.previous_process_was_killed |= any(unit in self._records for unit in units)
        self._records |= records

    async def release(self, unit: str) -> None:
        """Use the writer, so that the deletion follows every write of the unit's actors."""
        record, own = self._records.get(unit), (self._membership.name, self._membership.epoch)
        if record is not None and _owner_and_epoch(record.data) == own:
            # After a failure, this node takes the unit again, or the unit is freed with the lease.
            with suppress(StoreError):
                await self._storage.writer.write(
                    [Expect(*record[:4]), kinds.delete_one(*record[:3])]
                ).wait()
            self.moves += 1


def _of_kind(kind: str, records: list[Record]) -> list[Record]:
    return [it for it in records if it.kind == kind]


def _version_in(records: list[Record]) -> dict[str, tuple[int, int]]:
    heartbeats = heartbeats_in(_of_kind(kinds.BEAT, records))
    return {name: (it.epoch, it.moves) for name, it in heartbeats.items()}


@lru_cache(maxsize=4096)
def _owner_and_epoch(data: str) -> tuple[str, int]:
    fields = json.loads(data)
    return fields["node"], fields["life"]
