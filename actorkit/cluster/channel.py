"""Envelopes between nodes: JSON, in NATS if it is small and else in the store."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from functools import partial

from ..base import DataError, StoreError
from ..codec import Json, dumps
from ..core import DeadLetter, logger, summary
from ..durable import Storage, letter_record
from ..store import Change, Record, kinds
from .layout import number_of
from .nats_connection import NatsConnection

LARGEST = 256 * 1024
_NAME = re.compile("[0-9a-z]{1,32}")
_LETTERS_A_MINUTE = 100


class EnvelopeChannel:
    def __init__(
        self, storage: Storage, connection: NatsConnection, take: Callable[[Json], None]
    ) -> None:
        self._storage, self._runtime, self.connection, self._take = (
            storage,
            storage.runtime,
            connection,
            take,
        )
        self._prefix, self.name = f"actorkit.{storage.id}", storage.runtime.id
        self._minute = self._letters = 0

    def start(self) -> None:
        for subject in (self.of_node(self.name), self.of_all()):
            self.connection.subscribe(subject, self.arrived)

    def of_node(self, name: str) -> str:
        return f"{self._prefix}.node.{name}"

    def of_pool(self, path: str) -> str:
        return f"{self._prefix}.pool.{number_of(path):x}"

    def of_all(self) -> str:
        return f"{self._prefix}.all"

    def to_node(self, name: str, envelope: Json) -> None:
        if name == self.name:
            self._take(json.loads(dumps(envelope | {"from": name})))
        else:
            self.send(self.of_node(name), envelope)

    def to_all(self, envelope: Json) -> None:
        self.send(self.of_all(), envelope)

    def send(self, subject: str, envelope: Json) -> None:
        envelope["from"] = self.name
        if len(text := dumps(envelope)) <= min(LARGEST, self.connection.largest):
            return self.connection.send(subject, text.encode())
        key, until = self._storage.new_key(), self._runtime.now() + kinds.LARGE.seconds_kept()
        pointer = {"verb": "large", "key": key}
        write = self._storage.writer.write(
            [Record(kinds.CLUSTER, kinds.LARGE, key, text, None, until)]
        )
        write.then(lambda error: None if error else self.send(subject, pointer))

    def arrived(self, data: bytes) -> None:
        if self._runtime.closed:
            return
        try:
            if len(data) > LARGEST:
                raise DataError(f"it has {len(data):,} bytes, and the most is {LARGEST:,}")
            self._open(json.loads(data))
        except Exception as error:
            self.refuse(error)

    def refuse(self, error: Exception, path: str = "", message: Json = None, *more: Change) -> None:
        """Make a dead letter of what cannot be read. With its `message`, it can be sent again."""
        runtime, storage = self._runtime, self._storage
        minute, count = int(runtime.now() // 60), self._letters
        self._minute, self._letters = minute, (count if minute == self._minute else 0) + 1
        if message is None and self._letters > _LETTERS_A_MINUTE:
            return
        failure = DataError(f"a message from the cluster is refused: {summary(error):.500}")
        id, now, message = (
            storage.new_key(),
            runtime.now(),
            message or {"handler": "", "arguments": {}},
        )
        storage.writer.write([letter_record(storage, id, path, message, failure), *more])
        runtime.dead_letters.append(
            DeadLetter(path, message["handler"], (), {}, failure, None, None, now, id)
        )
        logger.warning("dead letter for %r: %r", path, str(failure))
        runtime.events.emit("dead_letter", path, name=message["handler"], error=failure)

    def _open(self, envelope: Json) -> None:
        sender = envelope["from"]
        if not (isinstance(sender, str) and _NAME.fullmatch(sender)):
            raise DataError("its sender is no node")
        if envelope["verb"] == "large":
            self._runtime.start_soon(partial(self._fetch, envelope["key"]))
        else:
            self._take(envelope)

    async def _fetch(self, key: str) -> None:
        try:
            if (record := await self._storage.get(kinds.CLUSTER, kinds.LARGE, key)) is None:
                raise DataError("its content is no longer kept")
            self._take(json.loads(record.data))
        except StoreError:
            pass  # As if NATS had lost it.
        except Exception as error:
            self.refuse(error)
