from __future__ import annotations

from collections import deque
from collections.abc import AsyncIterator
from typing import Generic, TypeVar
from urllib.parse import quote, unquote

from .ref import Ref
from .runtime import Runtime
from .store import LAST_KEY

A_co = TypeVar("A_co", covariant=True)

_LONGEST_KEY = 1000
_OWNERS_IN_A_PAGE = 500


class Family(Generic[A_co]):
    """Durable actors by key: `family["ann"]` is a ref, whether or not that member is awake."""

    def __init__(self, runtime: Runtime, path: str) -> None:
        self._runtime = runtime
        self._path = path

    def __repr__(self) -> str:
        return f"<Family {self._path}>"

    def __getitem__(self, key: str) -> Ref[A_co]:
        if not isinstance(key, str):
            raise TypeError(f"{self._path}: a key is text, not {type(key).__name__}: use str(key)")
        if not 0 < len(key) <= _LONGEST_KEY:
            raise ValueError(f"{self._path}: a key has 1 to {_LONGEST_KEY:,} characters")
        return Ref(self._runtime, f"{self._path}/{name_for(key)}")

    def keys(self) -> AsyncIterator[str]:
        """List the members that have anything stored: `async for key in family.keys()`.

        This includes sleeping members and those on other nodes, and it wakes none of them. Keys
        are read a page at a time, so the loop may erase or purge members as it goes.

        Returns:
            An async iterator that yields each key once. A member that is created or erased
            during the loop may or may not appear.

        Raises:
            StoreError: The store cannot be read. The iterator raises this.
            ActorStopped: The system has closed. The iterator raises this.
        """
        return _Keys(self._runtime, self._path)


class _Keys(AsyncIterator[str]):
    """Not a generator, so a loop over it may end early without any clean-up."""

    def __init__(self, runtime: Runtime, path: str) -> None:
        self._runtime, self._path = runtime, path
        self._first = self._prefix = f"{path}/"
        self._owners = deque[str]()
        self._seen: list[str] = []
        """The names that may come again: `ann b` sorts between `ann` and `ann/child`."""

    async def __anext__(self) -> str:
        while self._owners or await self._read_page():
            below = self._owners.popleft().removeprefix(self._prefix)
            self._seen = [name for name in self._seen if below.startswith(name)]
            name = below.partition("/")[0]
            if name not in self._seen and is_member_name(name):
                self._seen.append(name)
                return key_for(name)
        raise StopAsyncIteration

    async def _read_page(self) -> bool:
        if self._runtime.closed:
            raise self._runtime.absent(self._path)
        storage, last = self._runtime.storage_for("a family"), self._prefix + LAST_KEY
        await storage.writer.settled()
        if owners := await storage.session.owners(self._first, last, _OWNERS_IN_A_PAGE):
            self._owners.extend(owners)
            self._first = f"{owners[-1]}\x01"
        return bool(owners)


def name_for(key: str) -> str:
    """Any text may be a key, so what a path cannot hold is percent-encoded."""
    return "".join(
        quote(char, safe="", errors="surrogatepass")
        if char in "%/" or not char.isprintable()
        else char
        for char in key
    )


def key_for(name: str) -> str:
    return unquote(name, errors="surrogatepass")


def is_member_name(name: str) -> bool:
    """Whether some key has this name. A path that was written by hand may be encoded wrongly."""
    try:
        return name_for(key_for(name)) == name
    except UnicodeDecodeError:
        return False
