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
    already_open,
    inbox_is_full,
)

_TITLE = "this MemoryStore"

RecordId = tuple[str, str, str]


class MemoryStore(Store):
    """A store for tests: it outlives each system that opens it, but not the process.

    It uses no thread, so it works in virtual time.
    """

    def __init__(self) -> None:
        self._tables = Tables()
        self._owned = False

    @asynccontextmanager
    async def _own(self) -> AsyncIterator[Tables]:
        if self._owned:
            raise await already_open(_TITLE, self._tables)
        self._owned = True
        try:
            yield self._tables
        finally:
            self._owned, self._tables.new_request = False, None

    @asynccontextmanager
    async def _visit(self) -> AsyncIterator[Tables]:
        yield self._tables


class Tables:
    """Other tasks run before and after each read and commit, as they would with a database."""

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
        found = [
            self._records[address]
            for kind in sorted(kinds)
            for address in self._range(owner, kind, first, last)
        ]
        await checkpoint()
        return (found[::-1] if backwards else found)[:limit]

    async def commit(self, changes: Sequence[Change]) -> None:
        await checkpoint()
        _check_texts(changes)
        self.apply(changes)
        await checkpoint()

    def apply(self, changes: Sequence[Change]) -> None:
        undo: list[tuple[RecordId, Record | None]] = []
        try:
            for change in changes:
                for address, record in self._effects(change):
                    undo.append((address, self._records.get(address)))
                    self._set(address, record)
        except Conflict:
            for address, record in reversed(undo):
                self._set(address, record)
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
        owned = (address for address in self._due if address[0] == owner)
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

    async def leave(self, data: str, time: float) -> None:
        await checkpoint()
        self.add_request(data, time)

    def add_request(self, data: str, time: float) -> None:
        if len(self._requests) >= MOST_REQUESTS:
            raise inbox_is_full(_TITLE)
        self._last_request += 1
        self._requests[self._last_request] = InboxRequest(self._last_request, data, time)
        if self.new_request is not None:
            self.new_request.set()

    async def requests(self, after: int) -> list[InboxRequest]:
        return [request for request in self._requests.values() if request.id > after]

    async def wait_for_requests(self, after: int) -> None:
        self.new_request = anyio.Event()
        await (checkpoint() if await self.requests(after) else self.new_request.wait())

    def hurry(self, seconds: float) -> None:
        pass

    def _kinds_of(self, owner: str) -> list[str]:
        return sorted(kind for other, kind in self._keys if other == owner)

    def _range(
        self, owner: str, kind: str, first: str = "", last: str = LAST_KEY
    ) -> list[RecordId]:
        keys = self._keys.get((owner, kind), [])
        found = keys[bisect_left(keys, first) : bisect_right(keys, last)]
        return [(owner, kind, key) for key in found]

    def _effects(self, change: Change) -> Sequence[tuple[RecordId, Record | None]]:
        match change:
            case Record():
                return [(change[:3], change)]
            case Delete():
                return [(address, None) for address in reversed(self._range(*change))]
            case DeleteAll(owner):
                ranges = (self._range(owner, kind) for kind in self._kinds_of(owner))
                return [(address, None) for each in ranges for address in reversed(each)]
            case Expire(owner, kind, when):
                addresses = [at for at in self._range(owner, kind) if at not in self._expiring]
                return [(at, self._records[at]._replace(expires=when)) for at in addresses]
            case Expect():
                record = self._records.get(change[:3])
                if (record and record.data) != change.data:
                    raise Conflict(f"{_TITLE} has changed since it was read")
        return []

    def _set(self, address: RecordId, record: Record | None) -> None:
        keys = self._keys.setdefault(address[:2], [])
        self._due.pop(address, None)
        self._expiring.pop(address, None)
        if record is None:
            del self._records[address], keys[bisect_left(keys, address[2])]
            if not keys:
                del self._keys[address[:2]]
            return
        if address not in self._records:
            insort(keys, address[2])
        self._records[address] = record
        if record.due is not None:
            self._due[address] = record.due
        if record.expires is not None:
            self._expiring[address] = record.expires


def _check_texts(changes: Sequence[Change]) -> None:
    """Refuse what no database can encode, so that a test with this store finds it too."""
    for change in changes:
        for field in change:
            if isinstance(field, str) and not field.isascii():
                try:
                    field.encode()
                except UnicodeEncodeError as error:
                    raise Rejected(f"{_TITLE}: {error}") from None
