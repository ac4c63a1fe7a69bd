"""Reads many records, a page at a time."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, Self, TypeVar

from .interface import LAST_KEY, Reader, Record

T = TypeVar("T")

_PAGE_SIZE = 1000

RecordsByKind = dict[str, deque[Record]]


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


async def read_all(reader: Reader, owner: str, kinds: Sequence[str]) -> RecordsByKind:
    """Return the owner's records of these kinds, in the order of their keys.

    Records that fit on one page take one read. More pages may come from different commits.
    """
    found: RecordsByKind = {kind: deque() for kind in kinds}
    unread = sorted(kinds)
    while unread:
        page = await reader.read(owner, unread, limit=_PAGE_SIZE)
        for record in page:
            found[record.kind].append(record)
        if len(page) < _PAGE_SIZE:
            break
        kind = page[-1].kind
        while page := await reader.read(owner, [kind], f"{page[-1].key}\x01", limit=_PAGE_SIZE):
            found[kind] += page
        unread = [other for other in unread if other > kind]
    return found


def take_each(items: deque[T]) -> Iterator[T]:
    """Empty the deque while iterating, so that its items are not all freed in one piece."""
    while items:
        yield items.popleft()
