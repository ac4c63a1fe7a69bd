"""Reads many records without holding them all in memory."""

from __future__ import annotations

from collections.abc import Callable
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
