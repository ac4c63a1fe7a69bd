"""A store that keeps its records in dicts."""

from __future__ import annotations

import heapq
from bisect import bisect_left, bisect_right, insort
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from itertools import islice

import anyio
from anyio.lowlevel import checkpoint

from .interface import (
    LAST_KEY,
    MOST_REQUESTS,
    Change,
    Conflict,
    Delete,
    DeleteAll,
    Dismiss,
    Expect,
    Expire,
    InboxRequest,
    Record,
    Rejected,
    Store,
    already_open_error,
    inbox_full_error,
)

_TITLE = "this MemoryStore"

RecordId = tuple[str, str, str]


class MemoryStore(Store):
    """A store for tests: it outlives each system that opens it, but not the process.

    It uses no thread, so it works in virtual time. To test a restart, pass the same `MemoryStore`
    to one `open_system` after another. It serves one system at a time, and no cluster.
    """

    def __init__(self) -> None:
        self._tables = MemorySession()
        self._owned = False

    @asynccontextmanager
    async def _own(self) -> AsyncIterator[MemorySession]:
        if self._owned:
            raise await already_open_error(_TITLE, self._tables)
        self._owned = True
        try:
            yield self._tables
        finally:
            self._owned, self._tables.new_request = False, None

    @asynccontextmanager
    async def _visit(self) -> AsyncIterator[MemorySession]:
        yield self._tables


class MemorySession:
    """A `StoreSession` in memory. As with a database, other tasks run during each operation."""

    def __init__(self) -> None:
        self.new_request: anyio.Event | None = None
        self._records: dict[RecordId, Record] = {}
        self._keys: dict[tuple[str, str], list[str]] = {}
        self._due: dict[RecordId, float] = {}
        self._expiring: dict[RecordId, float] = {}
        self._requests: dict[int, InboxRequest] = {}
        self._last_request = 0

    async def read(
        self,
        owner: str,
        kinds: Sequence[str],
        first: str = "",
        last: str = LAST_KEY,
        *,
        limit: int | None = None,
        backwards: bool = False,
    ) -> list[Record]:
        await checkpoint()
        found: list[Record] = []
        for kind in sorted(kinds, reverse=backwards):
            keys = self._keys.get((owner, kind), [])
            places = range(bisect_left(keys, first), bisect_right(keys, last))
            wanted = (places[::-1] if backwards else places)[:limit]
            found += [self._records[owner, kind, keys[place]] for place in wanted]
        await checkpoint()
        return found[:limit]

    async def read_each(self, kind: str, places: Sequence[tuple[str, str]]) -> list[Record]:
        await checkpoint()
        found = [it for owner, key in places if (it := self._records.get((owner, kind, key)))]
        await checkpoint()
        return found

    async def commit(self, changes: Sequence[Change]) -> None:
        await checkpoint()
        _check_texts(changes)
        self.apply(changes)
        await checkpoint()

    def apply(self, changes: Sequence[Change]) -> None:
        undo: list[tuple[RecordId, Record | None]] = []
        try:
            for change in changes:
                for record_id, record in self._new_records(change):
                    undo.append((record_id, self._records.get(record_id)))
                    self._set(record_id, record)
        except Conflict:
            for record_id, record in reversed(undo):
                self._set(record_id, record)
            raise
        for change in changes:
            if isinstance(change, Dismiss):
                self._requests.pop(change.id, None)

    async def purge(self, now: float, limit: int) -> int:
        count = self.drop_expired(now, limit)
        await checkpoint()
        return count

    def drop_expired(self, now: float, limit: int | None) -> int:
        expired = [*islice((at for at, when in self._expiring.items() if when <= now), limit)]
        self.apply([Delete(owner, kind, key, key) for owner, kind, key in expired])
        return len(expired)

    async def soonest(self, owner: str, limit: int) -> list[Record]:
        await checkpoint()
        owned = (record_id for record_id in self._due if record_id[0] == owner)
        found = [self._records[at] for at in heapq.nsmallest(limit, owned, self._due.__getitem__)]
        await checkpoint()
        return found

    async def owners(self, first: str, last: str, limit: int) -> list[str]:
        await checkpoint()
        return heapq.nsmallest(limit, {owner for owner, _ in self._keys if first <= owner <= last})

    async def kinds(self, owner: str) -> list[str]:
        await checkpoint()
        return self._kinds_of(owner)

    async def compact(self) -> None:
        await checkpoint()

    async def put_request(self, data: str, time: float) -> None:
        await checkpoint()
        self.add_request(data, time)

    def add_request(self, data: str, time: float) -> None:
        if len(self._requests) >= MOST_REQUESTS:
            raise inbox_full_error(_TITLE)
        self._last_request += 1
        self._requests[self._last_request] = InboxRequest(self._last_request, data, time)
        if self.new_request is not None:
            self.new_request.set()

    async def requests(self, after: int) -> list[InboxRequest]:
        return [request for request in self._requests.values() if request.id > after]

    async def wait_for_requests(self, after: int) -> None:
        self.new_request = anyio.Event()
        await (checkpoint() if await self.requests(after) else self.new_request.wait())

    def limit_outage_wait(self, seconds: float) -> None:
        pass

    def _kinds_of(self, owner: str) -> list[str]:
        return sorted(kind for other, kind in self._keys if other == owner)

    def _range(
        self, owner: str, kind: str, first: str = "", last: str = LAST_KEY
    ) -> list[RecordId]:
        keys = self._keys.get((owner, kind), [])
        found = keys[bisect_left(keys, first) : bisect_right(keys, last)]
        return [(owner, kind, key) for key in found]

    def _new_records(self, change: Change) -> Sequence[tuple[RecordId, Record | None]]:
        match change:
            case Record():
                return [(change[:3], change)]
            case Delete():
                return [(record_id, None) for record_id in reversed(self._range(*change))]
            case DeleteAll(owner):
                ranges = (self._range(owner, kind) for kind in self._kinds_of(owner))
                return [(record_id, None) for each in ranges for record_id in reversed(each)]
            case Expire(owner, kind, when):
                record_ids = [at for at in self._range(owner, kind) if at not in self._expiring]
                return [(at, self._records[at]._replace(expires=when)) for at in record_ids]
            case Expect():
                record = self._records.get(change[:3])
                if (record and record.data) != change.data:
                    raise Conflict(f"{_TITLE} has changed since it was read")
        return []

    def _set(self, record_id: RecordId, record: Record | None) -> None:
        keys = self._keys.setdefault(record_id[:2], [])
        self._due.pop(record_id, None)
        self._expiring.pop(record_id, None)
        if record is None:
            del self._records[record_id], keys[bisect_left(keys, record_id[2])]
            if not keys:
                del self._keys[record_id[:2]]
            return
        if record_id not in self._records:
            insort(keys, record_id[2])
        self._records[record_id] = record
        if record.due is not None:
            self._due[record_id] = record.due
        if record.expires is not None:
            self._expiring[record_id] = record.expires


def _check_texts(changes: Sequence[Change]) -> None:
    """Reject text that no database can encode, so that tests with this store fail on it too."""
    for change in changes:
        for field in change:
            if isinstance(field, str) and not field.isascii():
                try:
                    field.encode()
                except UnicodeEncodeError as error:
                    raise Rejected(f"{_TITLE}: {error}") from None
