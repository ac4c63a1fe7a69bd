"""The finished items of a durable pipeline, in the store."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..base import DataError, StoreError
from ..codec import Fingerprint, decode_error, dumps, encode_error, fingerprint, result_type
from ..durable import Storage
from ..store import Expire, Record, kinds
from .results import Done, Failed, Result


class Ledger:
    """An item is known by its value and occurrence, so the input may come in another order."""

    def __init__(self, storage: Storage, path: str, last_stage: Callable[..., Any]) -> None:
        self._storage, self._path = storage, path
        self._type = result_type(last_stage)
        self._title = f"{path}: a result"
        self._began = storage.new_key()
        self._is_new = True
        self._delivered: dict[int, str] = {}
        """For each item that had a stored result, the key of the last that was used."""
        self._marks: dict[int, Fingerprint] = {}
        """Of the items in flight. They are taken at the start, as a stage may change its item."""

    async def open(self) -> None:
        await self._storage.writer.settled()
        self._is_new = not await self._storage.session.read(self._path, [kinds.RESULT], limit=1)

    async def recall(self, number: int, item: object) -> Result | None:
        mark = fingerprint(f"{self._path}: an item", item)
        while not self._is_new and (record := await self._next_stored(mark.digest)):
            data, now = kinds.parse(record), self._storage.runtime.now()
            if (record.expires or now) >= now and mark.agrees_with(data.get("defaults", {})):
                return self._read(item, data)
        self._marks[number] = mark
        return None

    async def _next_stored(self, name: str) -> Record | None:
        last = self._delivered.get(int(name, 16), "")
        # The first key after the last one, and none that this run has written.
        first, until = f"{name}/{last}\x01", f"{name}/{self._began}"
        session = self._storage.session
        for record in await session.read(self._path, [kinds.RESULT], first, until, limit=1):
            self._delivered[int(name, 16)] = record.key.partition("/")[2]
            return record
        return None

    async def keep(self, number: int, result: Result, stage: str) -> Result:
        """What cannot be stored has failed, for this run only."""
        storage, (name, defaults) = self._storage, self._marks.pop(number)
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

    def _read(self, item: object, data: Any) -> Result:
        codec = self._storage.codec
        if "error" in data:
            return Failed(item, data["stage"], decode_error(codec, data["error"]))
        advice = ": give the run another name, or erase this one"
        return Done(item, codec.decode(data["value"], self._type, self._title, advice))
