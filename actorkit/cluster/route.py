"""Sending to an actor that may be on any node."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import anyio
import attrs
from anyio.lowlevel import checkpoint

from supervisors.lowlevel import current_incarnation

from ..codec import Arguments, Json, chunk_type, decode_error, result_type
from ..core import (
    Chunks,
    Handler,
    Inbox,
    Method,
    Ref,
    Route,
    SendOptions,
    Signal,
    SignalKey,
    router_of,
)
from ..durable import Storage, Subject
from ..journal import RESEND_PREFIX, step_of, stored_with
from ..store import signal_fields
from . import messages
from .calls import RemoteCalls
from .channel import EnvelopeChannel
from .layout import head_of
from .local_delivery import LocalDelivery, Moved
from .outbox import SIGNALS, Outbox
from .placement import Placement
from .remote_stream import open_stream

T = TypeVar("T")


class ClusterRoute(Route):
    """The route to the cluster's actors. A `unit` of None means that the path is a pool."""

    def __init__(
        self,
        storage: Storage,
        placement: Placement,
        local: LocalDelivery,
        outbox: Outbox,
        calls: RemoteCalls,
        channel: EnvelopeChannel,
    ) -> None:
        self._storage, self._runtime, self._codec = storage, storage.runtime, storage.codec
        self._local, self._outbox, self._calls, self._channel = local, outbox, calls, channel
        self._placement = placement

    def claims(self, path: str) -> bool:
        if self._placement.kinds.get(path) == "pool":
            return path in self._placement.pools or self._placement.others_offer(path)
        if (unit := self._placement.unit_of(path)) is None:
            return False
        # An actor and its children are always together, so they send to each other directly.
        incarnation = current_incarnation.get()
        own = (
            ""
            if incarnation is None or incarnation.node.tree is not self._runtime
            else incarnation.node.path
        )
        return not f"{own}/".startswith(f"{head_of(path, unit)}/")

    def is_placed(self, path: str) -> bool:
        return self._placement.unit_of(path) is not None

    async def tell(self, ref: Ref[Any], method: Method, arguments: Arguments) -> None:
        unit, path, options = self._placement.unit_of(ref.path), ref.path, ref._options

        async def here(inbox: Inbox) -> None:
            await inbox.send(inbox.make_message("handler", method, *arguments, options))

        handler = messages.handler_for(path, method, arguments, "handler")
        if unit is None:
            await _flush(options)
            options = stored_with(options)
        if self._is_here(unit, path):
            with suppress(Moved):
                await self._visit(unit, path, here)
                return
        fields = messages.written(self._runtime, path, handler, arguments, options)
        if unit is None:
            await self._call(
                None, {"verb": "tell", "path": path, "message": fields}, f"tells {path}", handler
            )
        else:
            await self._outbox.leave(unit, path, fields, step_of(options))

    async def signal(self, ref: Ref[Any], key: SignalKey, signal: Signal[T], value: T) -> None:
        unit, path = self._unit_of_actor(ref.path), ref.path
        fields = signal_fields(self._codec, path, signal, value, key[1])
        await self._outbox.leave(unit, path, fields, step_of(ref._options))
        if self._local.has(unit):
            with suppress(Exception):  # It is stored, and is delivered when that can be.
                await self._outbox.deliver(unit, path + SIGNALS)

    async def ask(self, ref: Ref[Any], method: Method, arguments: Arguments) -> object:
        unit, path, options = self._placement.unit_of(ref.path), ref.path, ref._options

        async def here(inbox: Inbox) -> Any:
            return await self._local.ask(
                inbox, inbox.make_message(handler.kind, method, *arguments, options)
            )

        handler = messages.handler_for(path, method, arguments, "handler", "query")
        if handler.kind == "query":
            await checkpoint()  # Or a loop that polls it would starve the actor that it awaits.
        if step_of(options) is not None or (unit is not None and handler.kind != "query"):
            options = await self._repeatable(unit, handler, options)
        if self._is_here(unit, path):
            with suppress(Moved):
                return await self._visit(unit, path, here, is_a_query=handler.kind == "query")
        fields = messages.written(self._runtime, path, handler, arguments, options)
        envelope: Json = {"verb": "ask", "path": path, "message": fields}
        envelope |= {"query": True} if handler.kind == "query" else {}
        return await self._call(unit, envelope, f"asks {path}.{handler.name}", handler)

    @asynccontextmanager
    async def stream(
        self, ref: Ref[Any], method: Method, arguments: Arguments
    ) -> AsyncIterator[Chunks[Any]]:
        unit, path, options = self._placement.unit_of(ref.path), ref.path, ref._options
        handler = messages.handler_for(path, method, arguments, "stream")
        fields = messages.written(
            self._runtime, path, handler, arguments, await self._repeatable(unit, handler, options)
        )
        envelope, text = (
            {"verb": "stream", "path": path, "message": fields},
            f"reads the stream {path}.{handler.name}",
        )
        async with open_stream(
            self._calls, unit, envelope, text, partial(self._outcome, path, handler)
        ) as chunks:
            yield chunks

    async def interrupt(self, ref: Ref[Any], message_id: str | None) -> bool:
        if not self.is_placed(ref.path):
            return await super().interrupt(ref, message_id)
        return bool(await self.order(ref.path, "interrupt", message_id))

    async def stop(self, ref: Ref[Any]) -> None:
        if not self.is_placed(ref.path):
            return await super().stop(ref)
        await self.order(ref.path, "stop")
        with anyio.move_on_after(self._placement.membership.lease):
            while self._placement.kinds.get(ref.path) == "actor":
                await self._placement.changed()

    async def join(self, ref: Ref[Any]) -> None:
        await (self.order(ref.path, "join") if self.is_placed(ref.path) else super().join(ref))

    async def order(self, path: str, verb: str, argument: Json = None) -> Any:
        unit = self._unit_of_actor(path)
        if self._local.has(unit):
            with suppress(Moved):
                return await self._local.order(unit, path, verb, argument)
        envelope = {"verb": "order", "path": path, "order": verb, "argument": argument}
        return await self._call(unit, envelope, f"waits to {verb} {path}", None)

    async def forget(self, node: str, subject: Subject) -> None:
        """Returns when the node has done it, or has left the cluster."""
        envelope = {"verb": "forget", "node": node, "path": subject.path}
        envelope["subject"] = subject.to_text()
        await self._call(None, envelope, f"waits for the node {node} to purge", None)

    def _unit_of_actor(self, path: str) -> str:
        if (unit := self._placement.unit_of(path)) is None:
            raise TypeError(f"{path} is a pool across nodes, which takes only messages")
        return unit

    def _is_here(self, unit: str | None, path: str) -> bool:
        if unit is None:
            return not self._channel.connection.is_connected and router_of(self._runtime).can_reach(
                path
            )
        return self._local.has(unit)

    async def _visit(self, unit: str | None, path: str, work: Any, is_a_query: bool = False) -> Any:
        return await self._local.visit(
            unit, path, work, outbox=not is_a_query and unit in self._outbox.may_have_some
        )

    async def _repeatable(
        self, unit: str | None, handler: Handler, options: SendOptions
    ) -> SendOptions:
        """With an id, by which the next owner knows it, and its reply."""
        step, id = step_of(options), options.message_id
        if unit is None or handler.kind == "query":
            await _flush(options)
            return stored_with(options)
        if step is not None:
            step.sent = True
            await step.journal.flush(begun=None if step.recorded else step)
            step.journal.owner.reset_crash_count()
        return attrs.evolve(
            stored_with(options), message_id=id or RESEND_PREFIX + self._storage.new_key()
        )

    async def _call(
        self, unit: str | None, envelope: Json, text: str, handler: Handler | None
    ) -> Any:
        with self._calls.opened(unit, envelope, text) as call:
            return self._outcome(envelope["path"], handler, await self._calls.answer_to(call))

    def _outcome(self, path: str, handler: Handler | None, answer: Json) -> Any:
        if "error" in answer:
            raise decode_error(
                self._codec, answer["error"], () if handler is None else handler.raises
            )
        if handler is None:
            return answer["value"]
        title = f"{path}: the reply of {handler.name}"
        if "chunk" in answer:
            return self._codec.decode(answer["chunk"], chunk_type(handler.function), title)
        value = answer["value"]
        return (
            None
            if value is None
            else self._codec.decode(value, result_type(handler.function), title)
        )


async def _flush(options: SendOptions) -> None:
    """What the message was computed from must be on disk before it leaves."""
    if (step := step_of(options)) is not None:
        await step.journal.flush()
