"""What other processes leave in the store's inbox: signals, and dead letters to send again.

A request stays there until its actor runs, and is removed in the transaction that carries it out.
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
from .signals import signal_key
from .storage import storage_for
from .subject import is_within

_AFTER_A_FAILURE = 1.0


class _Waiting(NamedTuple):
    id: int
    data: Json
    expires: float


class Requests(Watchable):
    def __init__(self, runtime: Runtime) -> None:
        super().__init__()
        self._storage, self._runtime = storage_for(runtime, "a request"), runtime
        self._waiting: dict[str, list[_Waiting]] = {}
        """By the path of their actor."""
        self._delivering: dict[object, tuple[str, list[_Waiting]]] = {}
        """The path and the remaining requests of each delivery in progress."""
        self._reading = anyio.Lock(fast_acquire=True)
        self._next_expiry = math.inf
        self._last_id = 0
        self._busy = self._failed = False
        self._scope = anyio.CancelScope()

    def has_pending_work(self, last_serial: int) -> bool:
        return self._busy or (not self._failed and bool(self._deliverable()))

    def start(self) -> None:
        self._runtime.start_soon(self._run)

    def close(self, grace: float) -> None:
        self._scope.cancel()

    async def discard(self, path: str) -> None:
        """Delete the requests for the path, and for the paths below it."""
        await self.read_new()
        queues = [*self._waiting.items(), *self._delivering.values()]
        for queue in [own for target, own in queues if is_within(target, path)]:
            for write in [self._storage.writer.write([Dismiss(id)]) for id, _, _ in queue]:
                with suppress(Conflict):  # It has been carried out meanwhile.
                    await write.wait()
            queue.clear()
        self._waiting = {it: own for it, own in self._waiting.items() if not is_within(it, path)}

    async def read_new(self) -> None:
        async with self._reading:
            await self._read_new()

    async def _read_new(self) -> None:
        is_shared = self._storage.cluster is not None  # Other nodes take some of those that wait.
        requests = await self._storage.session.requests(0 if is_shared else self._last_id)
        if is_shared:
            ids, waiting = {request.id for request in requests}, self._waiting.items()
            left = ((path, [it for it in own if it.id in ids]) for path, own in waiting)
            self._waiting = {path: own for path, own in left if own}
        for request in [each for each in requests if each.id > self._last_id]:
            self._last_id, fields = request.id, self._parse(request)
            expires = request.time + kinds.LETTER.seconds_kept(self._storage.retention)
            self._next_expiry = min(self._next_expiry, expires)
            self._waiting.setdefault(fields["path"], []).append(
                _Waiting(request.id, fields, expires)
            )
        if self._next_expiry < self._runtime.now():
            self._drop_expired()

    def _drop_expired(self) -> None:
        now, waiting = self._runtime.now(), self._waiting
        self._waiting, self._next_expiry = {}, math.inf
        for id, fields, expires in chain.from_iterable(waiting.values()):
            if expires < now:
                logger.warning("request %d is dropped: no actor took it in time", id)
                self._storage.writer.write([Dismiss(id)])
            else:
                self._next_expiry = min(self._next_expiry, expires)
                self._waiting.setdefault(fields["path"], []).append(_Waiting(id, fields, expires))

    async def _run(self) -> None:
        with self._scope:
            while True:
                self._busy, self._failed = bool(self._deliverable()), False
                try:
                    await self._deliver_all()
                    self._busy = False
                    self.notify()
                    await (anyio.sleep(_AFTER_A_FAILURE) if self._failed else self._wait())
                    await self.read_new()
                except StoreError:
                    await anyio.sleep(_AFTER_A_FAILURE)

    async def deliver_to(self, inbox: DurableInbox) -> None:
        requests = self._waiting.pop(inbox.path, [])
        self._delivering[token := object()] = inbox.path, requests
        try:
            with inbox.kept_awake():
                while requests and not inbox.closed:
                    with suppress(Conflict):  # The actor's last node has carried it out.
                        await self._carry_out(inbox, *requests[0][:2])
                    del requests[:1]
        except (StoreError, MailboxFull, ActorStopped):
            self._failed = True
        finally:
            del self._delivering[token]
            if requests:
                self._waiting[inbox.path] = requests + self._waiting.get(inbox.path, [])

    async def _wait(self) -> None:
        """Wait for a new request, or for the actor of a waiting request to start."""
        if self._deliverable():
            return await anyio.lowlevel.checkpoint()
        if not self._waiting:
            return await self._storage.session.wait_for_requests(self._last_id)
        async with anyio.create_task_group() as tasks:

            async def until_an_arrival() -> None:
                while not self._deliverable():
                    await self._runtime.arrivals.changed()
                tasks.cancel_scope.cancel()

            tasks.start_soon(until_an_arrival)
            await self._storage.session.wait_for_requests(self._last_id)
            tasks.cancel_scope.cancel()

    def _deliverable(self) -> list[str]:
        runtime = self._runtime
        return [
            path
            for path in self._waiting
            if router_of(runtime).can_reach(path)
            and getattr(runtime.inboxes.get(path), "durable", True)
            and not self._storage.erasures.overlaps(path)
        ]

    async def _deliver_all(self) -> None:
        for path in self._deliverable():
            try:
                inbox = await Ref(self._runtime, path)._reach(patience=0)
            except Exception:  # A member that failed to start, which its family has logged.
                self._failed = True
                continue
            if isinstance(inbox, DurableInbox):
                await self.deliver_to(inbox)

    async def _carry_out(self, inbox: DurableInbox, id: int, fields: Json) -> None:
        if "signal" in fields:
            signal = {name: fields.get(name) for name in ("signal", "id", "value")}
            return await inbox.store_signal(signal, [Dismiss(id)])
        letters = self._runtime.service(DeadLetterStore)
        record = await self._storage.get("", kinds.LETTER, fields["retry"])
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
