"""`Records`, an ordered table of JSON values that a program keeps in the system's store."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping

from anyio.lowlevel import checkpoint_if_cancelled

from supervisors.utils import check_count

from ..base import DataError, StoreError
from ..codec import Json
from ..core import Runtime, current_interceptor
from ..journal import current_journal
from ..store import LAST_KEY, Change, Delete, Record, Rejected, kinds
from .eraser import check_path
from .storage import Storage, storage_for

# PostgreSQL keeps keys of up to this length in order in its index.
_LONGEST_KEY = 200
_LARGEST_PAGE = 1000
# Databases refuse NUL and surrogates, and `LAST_KEY` must sort after every key.
_FORBIDDEN_IN_A_KEY = re.compile(f"[\0\ud800-\udfff{LAST_KEY}]")


class Records:
    """JSON values under ordered text keys, in the system's store. `System.records` returns one.

    A key has 1 to 200 characters, and none of them is NUL, a surrogate or U+10FFFF. Keys are sorted
    by code point. Use a digest of text that may break these rules. Records never expire: delete
    them, or `erase` their path.

    Records are not part of a turn. A write is not undone if the turn fails. A durable turn that
    runs again makes its writes again, and reads the latest values.

    Every method raises `StoreError` if the store fails or has closed. It raises `RuntimeError` on
    another event loop than the system's, and in a `replay`, whose system has no store.
    """

    def __init__(self, runtime: Runtime, path: str) -> None:
        check_path("records", path)
        if not path.isprintable():
            raise TypeError(f"records takes a path, such as ref.path, not {path!r:.100}")
        # In a replay only the use is refused, so that an actor's lifespan can still run.
        self._storage = None if _is_in_a_replay() else storage_for(runtime, "system.records")
        self._path = path

    def __repr__(self) -> str:
        return f"<Records {self._path}>"

    async def get(self, key: str) -> Json:
        """Read one record. A cancelled call has no effect.

        Args:
            key: The record's key.

        Returns:
            The value, or None if there is no such record.

        Raises:
            TypeError: The key is not text.
            ValueError: The key is empty or too long, or has a forbidden character.
            StoreError: The store cannot be read.
        """
        _check_key("a key", key)
        found = await self._read(key, key, 1, reverse=False)
        return kinds.parse(found[0]) if found else None

    async def scan(
        self, prefix: str = "", *, after: str | None = None, limit: int = 100, reverse: bool = False
    ) -> list[tuple[str, Json]]:
        """Read one page of records, as of one commit. A cancelled call has no effect.

        Args:
            prefix: Only keys that begin with this text are read.
            after: The page begins after this key, in the direction of the scan. To get the next
                page, pass the last key of the previous page.
            limit: The size of the page, at most 1,000. A shorter page is the last one.
            reverse: Whether to go from the highest key to the lowest.

        Returns:
            Pairs of a key and its value, in order.

        Raises:
            TypeError: An argument has the wrong type.
            ValueError: `prefix` or `after` breaks the rules for keys, or `limit` is out of range.
            StoreError: The store cannot be read.
        """
        _check_key("a prefix", prefix, shortest=0)
        check_count("scan: limit", limit)
        if limit > _LARGEST_PAGE:
            raise ValueError(f"scan: limit is at most {_LARGEST_PAGE:,}; read on with after=")
        first, last = prefix, prefix + LAST_KEY
        if after is not None:
            _check_key("after", after)
            first, last = (first, min(last, after)) if reverse else (max(first, after), last)
        # The store's range includes both its ends, so the record at `after` may take one place.
        found = await self._read(first, last, limit + (after is not None), reverse=reverse)
        return [(it.key, kinds.parse(it)) for it in found if it.key != after][:limit]

    async def write(
        self, values: Mapping[str, object], *, delete_prefixes: Iterable[str] = ()
    ) -> None:
        """Store and delete records in one transaction, and wait until it has been committed.

        Writes are committed in the order of the calls.

        Args:
            values: The new value of each key. None deletes the record. Values are converted as by
                `json.dumps`, so a tuple is read back as a list.
            delete_prefixes: Every record whose key begins with one of these texts is deleted,
                before `values` are stored. The empty text deletes all the records of this path.

        Raises:
            TypeError: `values` is not a mapping, or a key or a prefix is not text.
            ValueError: A key or a prefix breaks the rules for keys.
            DataError: A value is not JSON.
            RuntimeError: The caller is in a `replay`.
            StoreError: The store cannot be written. As after any failed write, a durable turn is
                then rolled back and tried again, even if it catches the error.

        If the call is cancelled, all its changes are made or none. Later reads show which.
        """
        if _is_in_a_replay():
            raise RuntimeError(f"a replay cannot write the records of {self._path}")
        storage, changes = self._usable_storage(), self._changes(values, delete_prefixes)
        await checkpoint_if_cancelled()
        write = storage.writer.write(changes)
        try:
            await write.wait()
        except StoreError as error:
            # A full disk must not turn a stored message into a dead letter.
            if not isinstance(error, Rejected) and (journal := current_journal()) is not None:
                journal.control.hold_back(error)
            raise
        finally:
            if not write.done:  # asyncio's `Task.cancel` does not wait for the commit.
                storage.after_cancelled_writes = storage.writer.write(())

    def _changes(self, values: Mapping[str, object], prefixes: Iterable[str]) -> list[Change]:
        if not isinstance(values, Mapping):
            raise TypeError(f"write takes a dict of keys and values, not {type(values).__name__}")
        if isinstance(prefixes, str):
            raise TypeError(f"write delete_prefixes=[{prefixes!r:.100}], with the brackets")
        changes: list[Change] = []
        for prefix in prefixes:
            _check_key("a prefix", prefix, shortest=0)
            changes.append(Delete(self._path, kinds.USER_RECORD, prefix, prefix + LAST_KEY))
        for key, value in values.items():
            _check_key("a key", key)
            if value is None:
                changes.append(kinds.delete_one(self._path, kinds.USER_RECORD, key))
                continue
            try:
                data = json.dumps(value, separators=(",", ":"), allow_nan=False)
            except (TypeError, ValueError, RecursionError) as error:
                raise DataError(f"{self._path}: the record {key!r} is not JSON: {error}") from None
            changes.append(Record(self._path, kinds.USER_RECORD, key, data))
        return changes

    async def _read(self, first: str, last: str, limit: int, *, reverse: bool) -> list[Record]:
        storage = self._usable_storage()
        await storage.after_cancelled_writes.ended()
        return await storage.session.read(
            self._path, [kinds.USER_RECORD], first, last, limit=limit, backwards=reverse
        )

    def _usable_storage(self) -> Storage:
        if (storage := self._storage) is None:
            raise RuntimeError(f"a replay cannot read the records of {self._path}: use a tool")
        if storage.writer.closed:
            raise StoreError("the store has closed with its system")
        if storage.runtime.loop.runs_in_another_thread():
            raise RuntimeError(f"use the records of {self._path} on their system's event loop")
        return storage


def _is_in_a_replay() -> bool:
    return (interceptor := current_interceptor()) is not None and interceptor.is_a_replay


def _check_key(title: str, key: object, *, shortest: int = 1) -> None:
    if not isinstance(key, str):
        raise TypeError(f"records: {title} is text, not {type(key).__name__}")
    if not shortest <= len(key) <= _LONGEST_KEY:
        raise ValueError(
            f"records: {title} has {shortest} to {_LONGEST_KEY} characters, not {len(key):,}."
            " Use a digest of longer text"
        )
    if found := _FORBIDDEN_IN_A_KEY.search(key):
        raise ValueError(f"records: {title} cannot contain {found[0]!r}")
