from __future__ import annotations

from collections.abc import AsyncIterator
from typing import Generic, TypeVar
from urllib.parse import quote, unquote

from .ref import Ref
from .runtime import Runtime

A_co = TypeVar("A_co", covariant=True)

_LONGEST_KEY = 1000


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
        return self._runtime.durability_for("a family").member_keys(self._path)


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
