"""Stores the number of a family's shards, so that every node gives a member the same shard."""

from __future__ import annotations

from contextlib import suppress

from ..base import StoreError
from ..store import LAST_KEY, Change, Conflict, Expect, Record, kinds
from .storage import Storage

DEFAULT_SHARDS = 64
MAX_SHARDS = 4096


async def agree_on_shards(storage: Storage, path: str, wanted: int | None) -> int:
    """Return the number of shards of a family. If the family is new, store `wanted` first."""
    if wanted is not None and (type(wanted) is not int or not 1 <= wanted <= MAX_SHARDS):
        raise ValueError(
            f"{path}: shards must be a whole number from 1 to {MAX_SHARDS:,}, not {wanted!r}"
        )
    if wanted is None and storage.cluster is None:
        # Nothing is stored, so that the number can still be chosen before any member is used.
        record = await storage.get(path, kinds.SHARDS, "")
        return DEFAULT_SHARDS if record is None else _count_in(record)
    count = await _read_or_create(storage, path, wanted or DEFAULT_SHARDS)
    if wanted not in (None, count):
        raise ValueError(
            f"{path} is stored with shards={count}, so it cannot have shards={wanted}. Leave out"
            f" `shards` to keep the family as it is. For shards={wanted}, start a family with"
            " another name, or erase this family and its members first"
        )
    return count


async def _read_or_create(storage: Storage, path: str, count_if_new: int) -> int:
    await storage.writer.settled()
    while (record := await storage.get(path, kinds.SHARDS, "")) is None:
        # A family that was used before any number was stored has the default.
        count = DEFAULT_SHARDS if await _has_been_used(storage, path) else count_if_new
        changes: list[Change] = [
            Expect(path, kinds.SHARDS, "", None),
            Record(path, kinds.SHARDS, "", str(count)),
        ]
        with suppress(Conflict):  # Another node was first, so its number counts.
            if storage.cluster is None:
                await storage.writer.write(changes).wait()
            else:
                await storage.session.commit(changes)  # Unlike the writer, this needs no lease.
            return count
    return _count_in(record)


def _count_in(record: Record) -> int:
    stored = kinds.parse(record)
    if type(stored) is not int or not 1 <= stored <= MAX_SHARDS:
        raise StoreError(f"the store is corrupt: the number of shards of {record.owner} is invalid")
    return stored


async def _has_been_used(storage: Storage, path: str) -> bool:
    """Whether a member has stored state, or a message is on its way to one of the shards."""
    if await storage.session.owners(f"{path}/", f"{path}/{LAST_KEY}", 1):
        return True
    return any(unit.startswith(f"{path}//") for unit in await storage.session.kinds(kinds.POST))
