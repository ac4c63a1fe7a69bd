"""Reads many records, a page at a time."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, Self, TypeVar

from .interface import LAST_KEY, Reader, Record

T = TypeVar("T")

_PAGE_SIZE = 1000


class Pages(Generic[T]):
    """Iterates over an owner's records of one kind, a page at a time.

    Unlike an async generator, it needs no clean-up, so a loop over it may end early.
    """

    def __init__(
        self,
        reader: Reader,
        owner: str,
        kind: str,
        convert: Callable[[list[Record]], T],
        after: str = "",
    ) -> None:
        self._reader, self._owner, self._kind, self._convert = reader, owner, kind, convert
        self._first = after and f"{after}\x01"

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        page = await self._reader.read(
            self._owner, [self._kind], self._first, LAST_KEY, limit=_PAGE_SIZE
        )
        if not page:
            raise StopAsyncIteration
        self._first = f"{page[-1].key}\x01"
        return self._convert(page)


class RecordQueue:
    """Iterating over it takes the records out, so that they are not all freed in one piece."""

    def __init__(self) -> None:
        # The garbage collector stops visiting plain tuples of atoms, but never a `NamedTuple`.
        self._rows: deque[tuple[str, str, str, str, float | None, float | None]] = deque()

    def add(self, record: Record) -> None:
        self._rows.append(record[:])

    def __iter__(self) -> Iterator[Record]:
        return map(Record._make, take_each(self._rows))


RecordsByKind = dict[str, RecordQueue]


async def read_all(reader: Reader, owner: str, kinds: Sequence[str]) -> RecordsByKind:
    """Return the owner's records of these kinds, in the order of their keys.

    Records that fit on one page take one read. More pages may come from different commits.
    """
    found: RecordsByKind = {kind: RecordQueue() for kind in kinds}
    unread = sorted(kinds)
    while unread:
        page = await reader.read(owner, unread, limit=_PAGE_SIZE)
        for record in page:
            found[record.kind].add(record)
        if len(page) < _PAGE_SIZE:
            break
        kind = page[-1].kind
        while page := await reader.read(owner, [kind], f"{page[-1].key}\x01", limit=_PAGE_SIZE):
            for record in page:
                found[kind].add(record)
        unread = [other for other in unread if other > kind]
    return found


def take_each(items: deque[T]) -> Iterator[T]:
    """Empty the deque while iterating, so that its items are not all freed in one piece."""
    while items:
        yield items.popleft()
