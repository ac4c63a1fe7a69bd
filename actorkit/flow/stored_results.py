"""Stores the results of a durable pipeline, so that a later run can skip finished items."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..base import DataError, StoreError
from ..codec import Fingerprint, decode_error, dumps, encode_error, fingerprint, result_type
from ..durable import Storage
from ..store import Expire, Record, kinds
from .results import Done, Failed, Result


class StoredResults:
    """An item is identified by its value and by how many equal items came before it.

    A later run may therefore read the input in another order.
    """

    def __init__(self, storage: Storage, path: str, last_stage: Callable[..., object]) -> None:
        self._storage, self._path = storage, path
        self._type = result_type(last_stage)
        self._title = f"{path}: a result"
        self._first_key = storage.new_key()
        self._is_new = True
        self._delivered: dict[int, str] = {}
        """For each item's digest, the key of the stored result that was delivered last."""
        self._fingerprints: dict[int, Fingerprint] = {}
        """An item is fingerprinted when it is read, because a stage may change the item."""

    async def open(self) -> None:
        await self._storage.writer.settled()
        self._is_new = not await self._storage.session.read(self._path, [kinds.RESULT], limit=1)

    async def find(self, number: int, item: object) -> Result | None:
        identity = fingerprint(f"{self._path}: an item", item)
        while not self._is_new and (record := await self._next_stored(identity.digest)):
            data, now = kinds.parse(record), self._storage.runtime.now()
            if (record.expires or now) >= now and identity.agrees_with(data.get("defaults", {})):
                return self._decode(item, data)
        self._fingerprints[number] = identity
        return None

    async def _next_stored(self, name: str) -> Record | None:
        last = self._delivered.get(int(name, 16), "")
        # Read the next key after the last delivered key, but no key that this run has written.
        first, until = f"{name}/{last}\x01", f"{name}/{self._first_key}"
        session = self._storage.session
        for record in await session.read(self._path, [kinds.RESULT], first, until, limit=1):
            self._delivered[int(name, 16)] = record.key.partition("/")[2]
            return record
        return None

    async def save(self, number: int, result: Result, stage: str) -> Result:
        """Store and return the result. If it cannot be stored, it is `Failed` in this run only."""
        storage, (name, defaults) = self._storage, self._fingerprints.pop(number)
        try:
            if isinstance(result, Done):
                data = {"value": storage.codec.encode(result.value, self._type, self._title)}
            else:
                storage.runtime.loop.scrub(result.error)
                data = {"stage": result.stage, "error": encode_error(storage.codec, result.error)}
            if defaults:
                data["defaults"] = defaults
            record = Record(self._path, kinds.RESULT, f"{name}/{storage.new_key()}", dumps(data))
            await storage.writer.write([record]).wait()
        except (DataError, StoreError) as error:
            return Failed(result.item, stage, error)
        return result

    def finish(self) -> None:
        storage = self._storage
        until = storage.runtime.now() + kinds.RESULT.seconds_kept(storage.retention)
        storage.writer.write([Expire(self._path, kinds.RESULT, until)])

    def _decode(self, item: object, data: dict[str, Any]) -> Result:
        codec = self._storage.codec
        if "error" in data:
            return Failed(item, data["stage"], decode_error(codec, data["error"]))
        advice = ": give the run another name, or erase this one"
        return Done(item, codec.decode(data["value"], self._type, self._title, advice))
