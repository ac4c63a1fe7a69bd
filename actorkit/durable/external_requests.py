"""Carries out requests from other processes: to send a signal, or to retry a dead letter.

A request waits in the store until its actor runs. The transaction that carries out the request also
removes it.
"""

from __future__ import annotations

import json
import math
from contextlib import suppress
from itertools import chain
from typing import NamedTuple

import anyio

from mailboxes import MailboxFull
from supervisors.utils import Watchable

from ..base import ActorStopped, DataError, StoreError
from ..codec import Json, dumps
from ..core import Ref, Runtime, logger, router_of, summary
from ..store import Conflict, Dismiss, InboxRequest, kinds
from .dead_letters import DeadLetterStore
from .inbox import DurableInbox
from .paths import is_within
from .signals import signal_key
from .storage import storage_for

_RETRY_SECONDS = 1.0


class _PendingRequest(NamedTuple):
    id: int
    data: Json
    expires: float


class ExternalRequests(Watchable):
    def __init__(self, runtime: Runtime) -> None:
        super().__init__()
        self._storage, self._runtime = storage_for(runtime, "a request"), runtime
        self._waiting: dict[str, list[_PendingRequest]] = {}
        """The requests that are not being delivered, by the path of their actor."""
        self._delivering: dict[object, tuple[str, list[_PendingRequest]]] = {}
        """The path and the remaining requests of each delivery in progress."""
        self._reading = anyio.Lock(fast_acquire=True)
        self._next_expiry = math.inf
        self._last_id = 0
        self._busy = self._failed = False
        self._scope = anyio.CancelScope()

    def has_pending_work(self, last_serial: int) -> bool:
        return self._busy or (not self._failed and bool(self._deliverable_paths()))

    def start(self) -> None:
        self._runtime.start_soon(self._run)

    def close(self, grace: float) -> None:
        self._scope.cancel()

    async def discard(self, path: str) -> None:
        """Delete the requests for the path, and for the paths below it."""
        await self.read_new()
        queues = [*self._waiting.items(), *self._delivering.values()]
        for queue in [queue for target, queue in queues if is_within(target, path)]:
            for write in [self._storage.writer.write([Dismiss(id)]) for id, _, _ in queue]:
                with suppress(Conflict):  # The request has been carried out meanwhile.
                    await write.wait()
            queue.clear()
        self._waiting = {
            target: queue for target, queue in self._waiting.items() if not is_within(target, path)
        }

    async def read_new(self) -> None:
        async with self._reading:
            # In a cluster, other nodes carry out some waiting requests, so read them all again.
            is_shared = self._storage.cluster is not None
            requests = await self._storage.session.requests(0 if is_shared else self._last_id)
            if is_shared:
                ids, waiting = {request.id for request in requests}, self._waiting.items()
                left = ((path, [it for it in queue if it.id in ids]) for path, queue in waiting)
                self._waiting = {path: queue for path, queue in left if queue}
            for request in [each for each in requests if each.id > self._last_id]:
                self._last_id, fields = request.id, self._parse(request)
                expires = request.time + kinds.LETTER.seconds_kept(self._storage.retention)
                self._add(_PendingRequest(request.id, fields, expires))
            if self._next_expiry < self._runtime.now():
                self._drop_expired()

    def _add(self, request: _PendingRequest) -> None:
        self._next_expiry = min(self._next_expiry, request.expires)
        self._waiting.setdefault(request.data["path"], []).append(request)

    def _drop_expired(self) -> None:
        now, waiting = self._runtime.now(), self._waiting
        self._waiting, self._next_expiry = {}, math.inf
        for request in chain.from_iterable(waiting.values()):
            if request.expires < now:
                logger.warning("request %d is dropped: no actor took it in time", request.id)
                self._storage.writer.write([Dismiss(request.id)])
            else:
                self._add(request)

    async def _run(self) -> None:
        with self._scope:
            while True:
                self._busy, self._failed = bool(self._deliverable_paths()), False
                try:
                    await self._deliver_all()
                    self._busy = False
                    self.notify()
                    await (anyio.sleep(_RETRY_SECONDS) if self._failed else self._wait())
                    await self.read_new()
                except StoreError:
                    await anyio.sleep(_RETRY_SECONDS)

    async def deliver_to(self, inbox: DurableInbox) -> None:
        requests = self._waiting.pop(inbox.path, [])
        self._delivering[token := object()] = inbox.path, requests
        try:
            with inbox.kept_awake():
                while requests and not inbox.closed:
                    with suppress(Conflict):  # The actor's previous node has carried it out.
                        await self._carry_out(inbox, requests[0].id, requests[0].data)
                    del requests[:1]
        except (StoreError, MailboxFull, ActorStopped):
            self._failed = True
        finally:
            del self._delivering[token]
            if requests:
                self._waiting[inbox.path] = requests + self._waiting.get(inbox.path, [])

    async def _wait(self) -> None:
        """Wait for a new request, or for the actor of a waiting request to start."""
        if self._deliverable_paths():
            return await anyio.lowlevel.checkpoint()
        if not self._waiting:
            return await self._storage.session.wait_for_requests(self._last_id)
        async with anyio.create_task_group() as tasks:

            async def cancel_when_deliverable() -> None:
                while not self._deliverable_paths():
                    await self._runtime.arrivals.changed()
                tasks.cancel_scope.cancel()

            tasks.start_soon(cancel_when_deliverable)
            await self._storage.session.wait_for_requests(self._last_id)
            tasks.cancel_scope.cancel()

    def _deliverable_paths(self) -> list[str]:
        runtime = self._runtime
        return [
            path
            for path in self._waiting
            if router_of(runtime).can_reach(path)
            and getattr(runtime.inboxes.get(path), "durable", True)
            and not self._storage.erasures.overlaps(path)
        ]

    async def _deliver_all(self) -> None:
        for path in self._deliverable_paths():
            try:
                inbox = await Ref(self._runtime, path)._reach(patience=0)
            except Exception:  # A member failed to start. Its family has logged the error.
                self._failed = True
                continue
            if isinstance(inbox, DurableInbox):
                await self.deliver_to(inbox)

    async def _carry_out(self, inbox: DurableInbox, id: int, fields: Json) -> None:
        if "signal" in fields:
            signal = {name: fields.get(name) for name in ("signal", "id", "value")}
            return await inbox.store_signal(signal, [Dismiss(id)])
        letters = self._runtime.service(DeadLetterStore)
        record = await self._storage.get(kinds.SYSTEM, kinds.LETTER, fields["retry"])
        try:
            is_there = record is not None and kinds.parse(record)["path"] == inbox.path
            if record and is_there and await letters.send_to(inbox, record, [Dismiss(id)]):
                return
            logger.warning("request %d: %s has no dead letter %r", id, inbox.path, fields["retry"])
        except DataError as error:
            logger.error("request %d: %s", id, error)
        await self._storage.writer.write([Dismiss(id)]).wait()

    def _parse(self, request: InboxRequest) -> Json:
        """A malformed request gets a path that no actor has, and stays until it expires."""
        try:
            fields = json.loads(request.data)
            verb = "signal" if "signal" in fields else "retry"
            if not (isinstance(fields["path"], str) and isinstance(fields[verb], str)):
                raise TypeError(f"path and {verb} must be text")
            dumps(fields)
            if verb == "signal":
                hash(signal_key(self._storage.codec, fields["path"], fields))
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            logger.error("request %d in the inbox is malformed: %s", request.id, summary(error))
            return {"path": ""}
        return fields
