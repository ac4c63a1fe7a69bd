"""The interface that each kind of store implements.

A store is one ordered table of JSON records, and an inbox of requests from other processes. It
knows nothing of actors, so a new kind of record needs no change in any store.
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
LAST_KEY = "\U0010ffff"  # Keys are ordered by code point, so this sorts after every key.
OPENING = ("", "system", "opening")
"""The owner, kind and key of the record of the process that opened the store last."""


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
    """Sets the expiry time of the owner's records of one kind, unless they already have one."""

    owner: str
    kind: str
    when: float


class Expect(NamedTuple):
    """Fails the whole commit with `Conflict`, unless the record exists and has this data."""

    owner: str
    kind: str
    key: str
    data: str | None  # None means that the record must not exist.


class Dismiss(NamedTuple):
    """Removes a request from the inbox. In a shared store, a missing request is a `Conflict`."""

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
    """The store was locked or unreachable for too long. The changes are not the cause."""


@stored_as("actorkit.core.store.Rejected")
class Rejected(StoreError):
    """The store refuses the changes themselves, so trying them again can never succeed.

    A value is too large, a text is invalid, or a constraint is violated. A temporary failure,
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
        """Return the records from `first` to `last` as of one commit, sorted by kind and key."""


class StoreClient(Reader, Protocol):
    """What any process may do, whether or not a system has the store open."""

    async def put_request(self, data: str, time: float) -> None:
        """Put a request into the inbox, unless `MOST_REQUESTS` are waiting."""


class StoreSession(StoreClient, Protocol):
    """What the one system that owns the store may do. Every failure is a `StoreError`."""

    async def commit(self, changes: Sequence[Change]) -> None:
        """Make all the changes in order, or none. Only one task calls `commit` and `purge`."""

    async def read_each(self, kind: str, places: Sequence[tuple[str, str]]) -> list[Record]:
        """The records of one kind that exist at up to 499 different pairs of owner and key."""

    async def purge(self, now: float, limit: int) -> int:
        """Remove at most `limit` expired records, and return how many were removed."""

    async def soonest(self, owner: str, limit: int) -> list[Record]:
        """The owner's records that have a `due` time, the earliest first."""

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

    def limit_outage_wait(self, seconds: float) -> None:
        """From now on, wait at most this long for a server that is unavailable."""


class Store(ABC):
    """Where durable actors are kept: a `SQLiteStore`, `PostgresStore` or `MemoryStore`.

    Creating a store opens nothing. Pass it to `open_system`, or use its methods to leave a request
    for a system in another process. At most 10,000 requests can wait in a store.
    """

    @abstractmethod
    def _own(self) -> AbstractAsyncContextManager[StoreSession]:
        """Open the store for one system, and lock out every other system."""

    @abstractmethod
    def _visit(self) -> AbstractAsyncContextManager[StoreClient]:
        """Open the store without its lock, to read records and leave requests."""

    def _share(self) -> AbstractAsyncContextManager[StoreSession]:
        """Open the store for one node of a cluster."""
        raise ValueError('a cluster keeps its truth in PostgreSQL: pass store="postgresql://..."')

    def _read(self) -> AbstractAsyncContextManager[Reader]:
        """Open the store for a process that must change nothing."""
        return self._visit()

    async def signal(self, path: str, signal: Signal[T], value: T, *, id: Hashable = None) -> None:
        """Leave a signal for a durable actor. Any process can call this.

        The signal waits in the store until a system that has the store open delivers it.

        Args:
            path: The actor's path, such as `"team/writer"`.
            signal: The signal that the actor waits for.
            value: The value that the signal carries.
            id: The id that the actor passes to `wait_for`, if any.

        Raises:
            TypeError: The path is malformed, or the value does not have the signal's type.
            DataError: The value or the id cannot be stored.
            StoreError: The store cannot be opened, or too many requests are waiting in it.

        If the call is cancelled, the signal may or may not have been stored.
        """
        from .requests import signal_request

        request = signal_request(path, signal, value, id)
        async with self._visit() as client:
            await client.put_request(request, current_loop().now())

    async def retry(self, letter_id: str) -> None:
        """Ask the store's system to send a dead letter again. Any process can call this.

        The request waits in the store until the letter's durable actor runs. The call returns when
        the request is stored, and does not wait for the turn.

        Args:
            letter_id: The `id` of the `DeadLetter`.

        Raises:
            TypeError: `letter_id` is not text.
            LookupError: The store has no such dead letter.
            StoreError: The store cannot be opened, or too many requests are waiting in it.

        If the call is cancelled, the request may or may not have been stored.
        """
        from .requests import retry_request

        async with self._visit() as client:
            await client.put_request(await retry_request(client, letter_id), current_loop().now())


async def already_open_error(title: str, reader: Reader) -> StoreError:
    owner, kind, key = OPENING
    who = "a system that is just starting"
    for record in await reader.read(owner, [kind], key, key):
        if not (opening := json.loads(record.data))["closed"]:
            who = "process {pid} on {host} ({program}), since {since}".format_map(opening)
    return StoreError(f"{title} is already open in {who}: a store serves one system at a time")


def inbox_full_error(title: str) -> StoreError:
    return StoreError(f"{title} already holds {MOST_REQUESTS:,} requests that no system took")
