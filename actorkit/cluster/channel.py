"""Sends and receives envelopes. A small envelope travels in NATS, and a large one in the store."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial

from ..base import DataError, StoreError
from ..codec import Json, loads
from ..core import DeadLetter, logger, summary
from ..durable import Storage, letter_record
from ..store import Change, Record, kinds
from .envelopes import Envelope, LargePointer, envelope_from
from .nats_connection import NatsConnection
from .units import stable_hash

_MAX_BYTES = 256 * 1024
_NODE_NAME = re.compile("[0-9a-z]{1,32}")
_MAX_LETTERS_PER_MINUTE = 100


class EnvelopeChannel:
    def __init__(
        self, storage: Storage, connection: NatsConnection, dispatch: Callable[[Envelope], None]
    ) -> None:
        self._storage, self._runtime = storage, storage.runtime
        self.connection, self._dispatch = connection, dispatch
        self._prefix, self.name = f"actorkit.{storage.id}", storage.runtime.id
        self._minute = self._letters_this_minute = 0

    def start(self) -> None:
        for subject in (f"{self._prefix}.node.{self.name}", f"{self._prefix}.all"):
            self.connection.subscribe(subject, self._receive)

    def join_pool(self, path: str) -> None:
        """NATS gives each of the pool's requests to one of the nodes that have joined it."""
        self.connection.subscribe(self._pool_subject(path), self._receive, queue="workers")

    def leave_pool(self, path: str) -> None:
        self.connection.unsubscribe(self._pool_subject(path))

    def to_node(self, name: str, envelope: Envelope) -> None:
        if name == self.name:
            self._dispatch(envelope_from(loads(envelope.to_text(name))))
        else:
            self._send(f"{self._prefix}.node.{name}", envelope)

    def to_pool(self, path: str, envelope: Envelope) -> None:
        self._send(self._pool_subject(path), envelope)

    def to_all(self, envelope: Envelope) -> None:
        self._send(f"{self._prefix}.all", envelope)

    def refuse(self, error: Exception, path: str = "", message: Json = None, *more: Change) -> None:
        """Make a dead letter of input that cannot be read, and commit `more` together with it.

        A letter that has its `message` can be retried. The other letters are rate limited.
        """
        runtime, storage, now = self._runtime, self._storage, self._runtime.now()
        if (minute := int(now // 60)) != self._minute:
            self._minute, self._letters_this_minute = minute, 0
        self._letters_this_minute += 1
        if message is None and self._letters_this_minute > _MAX_LETTERS_PER_MINUTE:
            return
        failure = DataError(f"a message from the cluster is refused: {summary(error):.500}")
        id, message = storage.new_key(), message or {"handler": "", "arguments": {}}
        storage.writer.write([letter_record(storage, id, path, message, failure), *more])
        runtime.dead_letters.append(
            DeadLetter(path, message["handler"], (), {}, failure, None, None, now, id)
        )
        logger.warning("dead letter for %r: %r", path, str(failure))
        runtime.events.emit("dead_letter", path, name=message["handler"], error=failure)

    def _pool_subject(self, path: str) -> str:
        return f"{self._prefix}.pool.{stable_hash(path):x}"

    def _send(self, subject: str, envelope: Envelope) -> None:
        if len(text := envelope.to_text(self.name)) <= min(_MAX_BYTES, self.connection.max_payload):
            return self.connection.send(subject, text.encode())
        key, expires = self._storage.new_key(), self._runtime.now() + kinds.LARGE.seconds_kept()
        write = self._storage.writer.write(
            [Record(kinds.CLUSTER, kinds.LARGE, key, text, None, expires)]
        )
        write.then(lambda error: None if error else self._send(subject, LargePointer(key)))

    def _receive(self, payload: bytes) -> None:
        if self._runtime.closed:
            return
        try:
            if len(payload) > _MAX_BYTES:
                raise DataError(f"it has {len(payload):,} bytes, and the most is {_MAX_BYTES:,}")
            data = loads(payload)
            if not (isinstance(data["from"], str) and _NODE_NAME.fullmatch(data["from"])):
                raise DataError("its sender is no node")
            if data["verb"] == LargePointer.verb:
                self._runtime.start_soon(partial(self._fetch, LargePointer.from_json(data)))
            else:
                self._dispatch(envelope_from(data))
        except Exception as error:
            self.refuse(error)

    async def _fetch(self, pointer: LargePointer) -> None:
        try:
            if (record := await self._storage.get(kinds.CLUSTER, kinds.LARGE, pointer.key)) is None:
                raise DataError("its content is no longer kept")
            self._dispatch(envelope_from(loads(record.data)))
        except StoreError:
            pass  # The sender recovers as it does when NATS loses an envelope.
        except Exception as error:
            self.refuse(error)
