"""Lists the keys of a family's members from the store."""

from __future__ import annotations

from collections import deque
from collections.abc import AsyncIterator

from ..store import LAST_KEY
from .paths import is_member_name, member_key
from .storage import Storage

_OWNERS_IN_A_PAGE = 500


class MemberKeys(AsyncIterator[str]):
    """This is not a generator, so a loop over it may end early without any clean-up."""

    def __init__(self, storage: Storage, path: str) -> None:
        self._storage, self._runtime, self._path = storage, storage.runtime, path
        self._first = self._prefix = f"{path}/"
        self._owners = deque[str]()
        self._seen: list[str] = []
        """The names that may occur again. For example, `ann b` sorts between `ann` and `ann/child`.
        """

    async def __anext__(self) -> str:
        while self._owners or await self._read_page():
            below = self._owners.popleft().removeprefix(self._prefix)
            self._seen = [name for name in self._seen if below.startswith(name)]
            name = below.partition("/")[0]
            if name not in self._seen and is_member_name(name):
                self._seen.append(name)
                return member_key(name)
        raise StopAsyncIteration

    async def _read_page(self) -> bool:
        if self._runtime.closed:
            raise self._runtime.absent(self._path)
        storage, last = self._storage, self._prefix + LAST_KEY
        await storage.writer.settled()
        if owners := await storage.session.owners(self._first, last, _OWNERS_IN_A_PAGE):
            self._owners.extend(owners)
            self._first = f"{owners[-1]}\x01"
        return bool(owners)
