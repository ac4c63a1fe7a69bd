"""Reads and copies a durable actor's stored checkpoints. The actor's code is not needed."""

from __future__ import annotations

import os

from ..codec import Json
from ..durable import checkpoints_as_json
from ..store import Reader, Record, Store, kinds, store_at
from .reader import NotFound


async def fork(
    store: str | os.PathLike[str] | Store,
    path: str,
    into: str | os.PathLike[str] | Store,
    *,
    checkpoint: int | None = None,
) -> int:
    """Copy a durable actor's scratchpad into another store.

    Spawn the actor in that store under the same path, and it continues from the checkpoint. The
    actor's messages, signals and children are not copied.

    Args:
        store: The store that holds the actor, or its file or URL. It is not changed.
        path: The actor's path, which is the same in both stores.
        into: The store that receives the copy, or its file or URL.
        checkpoint: The id of one of the actor's last three checkpoints. The default is the latest.

    Returns:
        The id of the checkpoint that was copied.

    Raises:
        LookupError: `store` has no such actor, or no longer keeps that checkpoint.
        ValueError: `into` already holds an actor with this path.
        StoreError: A store cannot be opened, for example because a program is using `into`.

    If the call is cancelled, the actor has been copied either completely or not at all.
    """
    async with store_at(store)._read() as reader:
        records = await _records_of(reader, path)
    heads = {kinds.parse(each)["id"]: each for each in records if each.kind == kinds.CHECKPOINT}
    chosen = check_checkpoint_exists(
        path, max(heads) if checkpoint is None else checkpoint, sorted(heads)
    )
    revision = kinds.parse(heads[chosen])["revision"]
    entries = (each for each in records if each.kind == kinds.ENTRY)
    copied = [heads[chosen], *(it for it in entries if int(it.key.rpartition("/")[2]) <= revision)]
    async with store_at(into)._own() as session:
        if await session.read(path, kinds.OF_AN_ACTOR, limit=1):
            raise ValueError(f"{store_at(into)!r} already holds {path}: fork into a new store")
        await session.commit(copied)
    return chosen


async def checkpoints_of(reader: Reader, path: str) -> list[Json]:
    """Return each checkpoint's `id`, `handler`, `version` and `scratchpad`, oldest first."""
    records = await _records_of(reader, path)
    with kinds.reading(path):
        return checkpoints_as_json(path, records)


def check_checkpoint_exists(path: str, wanted: int, kept: list[int]) -> int:
    if wanted not in kept:
        raise NotFound(f"{path} has no checkpoint {wanted}: it keeps {kept}")
    return wanted


async def _records_of(reader: Reader, path: str) -> list[Record]:
    if not (records := await reader.read(path, [kinds.CHECKPOINT, kinds.ENTRY])):
        raise NotFound(
            f"the store has no checkpoint of {path}: is it durable, and is that its path?"
        )
    return records
