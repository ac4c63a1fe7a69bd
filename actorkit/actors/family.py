"""`Family`, the handle on a group of durable actors that are addressed by key."""

from __future__ import annotations

from collections.abc import AsyncIterator
from typing import Generic, TypeVar

from ..core import Ref, Runtime
from ..durable import MemberKeys, member_name, storage_for

A_co = TypeVar("A_co", covariant=True)

_LONGEST_KEY = 1000


class Family(Generic[A_co]):
    """Durable actors addressed by key. `family["ann"]` is a ref, even if that member is asleep.

    `system.family` makes a family. A key is text of 1 to 1,000 characters. Another type raises
    `TypeError`, and another length raises `ValueError`. In a member's path, `/`, `%` and
    unprintable characters are percent-encoded.

    A timer's tick wakes a sleeping member, and a member can sleep while a condition holds its
    messages. A member's lifespan runs each time that it wakes. If the lifespan sets a timer that
    the member already has, with the same handler, arguments and `every`, the timer keeps its
    schedule.
    """

    def __init__(self, runtime: Runtime, path: str, shards: int) -> None:
        self._runtime = runtime
        self._path = path
        self._shards = shards

    def __repr__(self) -> str:
        return f"<Family {self._path} shards={self._shards}>"

    @property
    def shards(self) -> int:
        """Into how many parts a cluster splits the family. Each part runs on one node.

        This is the number that is stored with the family, or 64 if no number is stored.
        """
        return self._shards

    def __getitem__(self, key: str) -> Ref[A_co]:
        if not isinstance(key, str):
            raise TypeError(f"{self._path}: a key is text, not {type(key).__name__}: use str(key)")
        if not 0 < len(key) <= _LONGEST_KEY:
            raise ValueError(f"{self._path}: a key has 1 to {_LONGEST_KEY:,} characters")
        return Ref(self._runtime, f"{self._path}/{member_name(key)}")

    def keys(self) -> AsyncIterator[str]:
        """List the members that have anything stored: `async for key in family.keys()`.

        This includes sleeping members and those on other nodes, and it wakes none of them. Keys
        are read a page at a time, so the loop may erase or purge members as it goes.

        A member that has only answered queries has nothing stored, and is not listed. In a cluster,
        a new member is listed once its node has taken its first message. A durable turn that runs
        again reads the keys again, so it may see different keys.

        Returns:
            An async iterator that yields each key once. A member that is created or erased
            during the loop may or may not appear.

        Raises:
            StoreError: The store cannot be read. The iterator raises this.
            ActorStopped: The system has closed. The iterator raises this.
        """
        return MemberKeys(storage_for(self._runtime, "a family"), self._path)
