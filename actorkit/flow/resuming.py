"""The finished items of a durable pipeline, in the store."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..core.data.calls import digest
from ..core.data.codec import dumps
from ..core.data.failures import decode_error, encode_error
from ..core.data.hints import result_type
from ..core.durable import kinds
from ..core.durable.storage import Storage
from ..core.errors import DataError, StoreError
from ..core.store import Expire, Record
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
        self._names: dict[int, str] = {}
        """Of the items in flight. They are taken at the start, as a stage may change its item."""

    async def open(self) -> None:
        storage = self._storage
        await storage.writer.settled()
        for record in await storage.session.read(self._path, [kinds.RESULT], limit=1):
            self._is_new = False
            if record.expires is not None:
                await storage.writer.write([Expire(self._path, kinds.RESULT, None)]).wait()

    async def recall(self, number: int, item: object) -> Result | None:
        name = digest(f"{self._path}: an item", item)
        if not self._is_new:
            last = self._delivered.get(int(name, 16), "")
            first, until = f"{name}/{last}\x01", f"{name}/{self._began}"
            session = self._storage.session
            for record in await session.read(self._path, [kinds.RESULT], first, until, limit=1):
                self._delivered[int(name, 16)] = record.key.partition("/")[2]
                return self._read(item, kinds.parse(record))
        self._names[number] = name
        return None

    async def keep(self, number: int, result: Result, stage: str) -> Result:
        """What cannot be stored has failed, for this run only."""
        storage, name = self._storage, self._names.pop(number)
        try:
            if isinstance(result, Done):
                data = {"value": storage.codec.encode(result.value, self._type, self._title)}
            else:
                storage.runtime.loop.scrub(result.error)
                data = {"stage": result.stage, "error": encode_error(storage.codec, result.error)}
            record = Record(self._path, kinds.RESULT, f"{name}/{storage.new_key()}", dumps(data))
            await storage.writer.write([record]).wait()
        except (DataError, StoreError) as error:
            return Failed(result.item, stage, error)
        return result

    def finish(self) -> None:
        storage = self._storage
        until = storage.runtime.now() + storage.retention.pipelines
        storage.writer.write([Expire(self._path, kinds.RESULT, until)])

    def _read(self, item: object, data: Any) -> Result:
        codec = self._storage.codec
        if "error" in data:
            return Failed(item, data["stage"], decode_error(codec, data["error"]))
        advice = ": give the run another name, or erase this one"
        return Done(item, codec.decode(data["value"], self._type, self._title, advice))
