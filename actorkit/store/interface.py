"""What durability needs from a database. `actorkit.store` implements it.

A store is one ordered table of JSON records, and an inbox for other processes. It knows nothing
of actors, so a new kind of record needs no change in any store.
"""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeVar

from ..base import StoreError, current_loop, stored_as

if TYPE_CHECKING:
    from ..core import Signal

T = TypeVar("T")

MOST_REQUESTS = 10_000
LAST_KEY = "\U0010ffff"
"""Keys are ordered by code point, and this is above them all."""
OPENING = ("", "system", "opening")
"""The record that says who has the store open, or had it last."""


class Record(NamedTuple):
    """As a change, it replaces the record with the same owner, kind and key."""

    owner: str
    kind: str
    key: str
    data: str
    due: float | None = None
    expires: float | None = None


class Delete(NamedTuple):
    """Removes the keys from `first` to `last`, both included."""

    owner: str
    kind: str
    first: str = ""
    last: str = LAST_KEY


class DeleteAll(NamedTuple):
    """Removes all the owner's records, of every kind."""

    owner: str


class Expire(NamedTuple):
    """Gives an expiry to those of the owner's records of one kind that have none."""

    owner: str
    kind: str
    when: float


class Expect(NamedTuple):
    """Refuses the whole commit with `Conflict`, unless the record is there with this data."""

    owner: str
    kind: str
    key: str
    data: str | None
    """None expects no record."""


class Dismiss(NamedTuple):
    """Removes a request from the inbox. In a shared store, one that is gone is a `Conflict`."""

    id: int


Change = Record | Delete | DeleteAll | Expire | Expect | Dismiss


class InboxRequest(NamedTuple):
    id: int
    data: str
    time: float


@stored_as("actorkit.core.store.Conflict")
class Conflict(StoreError):
    """An `Expect` was not met."""


@stored_as("actorkit.core.store.Busy")
class Busy(StoreError):
    """The store could not be had in time, whatever the changes were."""


@stored_as("actorkit.core.store.Rejected")
class Rejected(StoreError):
    """The store refuses the changes themselves, so trying them again can never succeed.

    A value is too large, a text is invalid, or a constraint is violated. A failure that may pass,
    such as a full disk or a lost connection, is never `Rejected`.
    """


class Reader(Protocol):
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
        """Records as of one commit, in the order of kind and key."""


class StoreClient(Reader, Protocol):
    """What any process may do, whether or not a system has the store open."""

    async def leave(self, data: str, time: float) -> None:
        """Put a request into the inbox, unless `MOST_REQUESTS` are waiting."""


class StoreSession(StoreClient, Protocol):
    """What the one system that owns the store may do. Every failure is a `StoreError`."""

    async def commit(self, changes: Sequence[Change]) -> None:
        """Make all the changes in order, or none. Only one task calls this, and `purge`."""

    async def purge(self, now: float, limit: int) -> int:
        """Remove at most `limit` expired records, and say how many."""

    async def soonest(self, owner: str, limit: int) -> list[Record]:
        """The owner's records that have a `due` time, in its order."""

    async def owners(self, first: str, last: str, limit: int) -> list[str]:
        """The first owners from `first` to `last` that have records, in order."""

    async def kinds(self, owner: str) -> list[str]:
        """The kinds of the owner's records, in order."""

    async def compact(self) -> None:
        """Remove the remains of deleted records from the store's files, if the store can."""

    async def requests(self, after: int) -> list[InboxRequest]:
        """The requests with a higher id, in order. Ids are never used again."""

    async def wait_for_requests(self, after: int) -> None:
        """Return when there may be a request with a higher id."""

    def hurry(self, seconds: float) -> None:
        """The system is closing, so a server that is away is waited for only so long."""


class Store(ABC):
    """Where durable actors are kept: a `SQLiteStore`, `PostgresStore` or `MemoryStore`."""

    @abstractmethod
    def _own(self) -> AbstractAsyncContextManager[StoreSession]: ...

    @abstractmethod
    def _visit(self) -> AbstractAsyncContextManager[StoreClient]: ...

    def _share(self) -> AbstractAsyncContextManager[StoreSession]:
        """For one node of a cluster."""
        raise ValueError('a cluster keeps its truth in PostgreSQL: pass store="postgresql://..."')

    def _read(self) -> AbstractAsyncContextManager[Reader]:
        """For a process that must change nothing."""
        return self._visit()

    async def signal(self, path: str, signal: Signal[T], value: T, *, id: Hashable = None) -> None:
        """From any process, leave a signal for the durable actor at `path`."""
        from .requests import signal_request

        request = signal_request(path, signal, value, id)
        async with self._visit() as visit:
            await visit.leave(request, current_loop().now())

    async def retry(self, letter_id: str) -> None:
        """From any process, ask the store's system to send a dead letter again."""
        from .requests import retry_request

        async with self._visit() as visit:
            await visit.leave(await retry_request(visit, letter_id), current_loop().now())


async def already_open(title: str, reader: Reader) -> StoreError:
    owner, kind, key = OPENING
    who = "a system that is just starting"
    for record in await reader.read(owner, [kind], key, key):
        if not (opening := json.loads(record.data))["closed"]:
            who = "process {pid} on {host} ({program}), since {since}".format_map(opening)
    return StoreError(f"{title} is already open in {who}: a store serves one system at a time")


def inbox_is_full(title: str) -> StoreError:
    return StoreError(f"{title} already holds {MOST_REQUESTS:,} requests that no system took")
