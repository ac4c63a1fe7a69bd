"""Sending to an actor that may be on any node."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

import attrs
from anyio.lowlevel import checkpoint

from ..codec import Arguments, Json, chunk_type, decode_error, result_type
from ..core.durable import deaths, kinds
from ..core.durable.signals import signal_fields
from ..core.durable.storage import Storage
from ..core.durable.subject import Subject
from ..core.handlers import Handler
from ..core.inbox import Inbox
from ..core.message import Options
from ..core.signals import Signal
from ..core.stream import Chunks
from . import letters
from .calls import Calls
from .home import Home, Moved
from .mail import Mail
from .post import SIGNALS, Post
from .reading import open_stream


class Sending:
    """Its `unit` is None for a pool."""

    def __init__(self, storage: Storage, home: Home, post: Post, calls: Calls, mail: Mail) -> None:
        self._storage, self._runtime, self._codec = storage, storage.runtime, storage.codec
        self._home, self._post, self._calls, self._mail = home, post, calls, mail

    async def tell(
        self, unit: str | None, path: str, method: Any, given: Arguments, options: Options
    ) -> None:
        async def here(inbox: Inbox) -> None:
            await inbox.send(inbox.compose("handler", method, *given, options))

        handler = letters.handler_for(path, method, given, "handler")
        if unit is None:
            await _flush(options)
            options = attrs.evolve(options, step=None)
        if self._is_here(unit, path):
            with suppress(Moved):
                await self._visit(unit, path, here)
                return
        fields = letters.written(self._runtime, path, handler, given, options)
        if unit is None:
            await self._call(
                None, {"verb": "tell", "path": path, "message": fields}, f"tells {path}", handler
            )
        else:
            await self._post.leave(unit, path, fields, options.step)

    async def signal(
        self, unit: str, path: str, signal: Signal[Any], value: object, id: object, options: Options
    ) -> None:
        fields = signal_fields(self._codec, path, signal, value, id)
        await self._post.leave(unit, path, fields, options.step)
        if self._home.has(unit):
            with suppress(Exception):  # It is stored, and is delivered when that can be.
                await self._post.deliver(unit, path + SIGNALS)

    async def ask(
        self, unit: str | None, path: str, method: Any, given: Arguments, options: Options
    ) -> Any:
        async def here(inbox: Inbox) -> Any:
            return await self._home.ask(inbox, inbox.compose(handler.kind, method, *given, options))

        handler = letters.handler_for(path, method, given, "handler", "query")
        if handler.kind == "query":
            await checkpoint()  # Or a loop that polls it would starve the actor that it awaits.
        if options.step is not None or (unit is not None and handler.kind != "query"):
            options = await self._repeatable(unit, handler, options)
        if self._is_here(unit, path):
            with suppress(Moved):
                return await self._visit(unit, path, here, is_a_query=handler.kind == "query")
        fields = letters.written(self._runtime, path, handler, given, options)
        envelope: Json = {"verb": "ask", "path": path, "message": fields}
        envelope |= {"query": True} if handler.kind == "query" else {}
        return await self._call(unit, envelope, f"asks {path}.{handler.name}", handler)

    @asynccontextmanager
    async def stream(
        self, unit: str | None, path: str, method: Any, given: Arguments, options: Options
    ) -> AsyncIterator[Chunks[Any]]:
        handler = letters.handler_for(path, method, given, "stream")
        fields = letters.written(
            self._runtime, path, handler, given, await self._repeatable(unit, handler, options)
        )
        envelope, text = (
            {"verb": "stream", "path": path, "message": fields},
            f"reads the stream {path}.{handler.name}",
        )
        async with open_stream(
            self._calls, unit, envelope, text, partial(self._outcome, path, handler)
        ) as chunks:
            yield chunks

    async def order(self, unit: str, path: str, verb: str, argument: Json) -> Any:
        if self._home.has(unit):
            with suppress(Moved):
                return await self._home.order(unit, path, verb, argument)
        envelope = {"verb": "order", "path": path, "order": verb, "argument": argument}
        return await self._call(unit, envelope, f"waits to {verb} {path}", None)

    async def forget(self, node: str, subject: Subject) -> None:
        """Returns when the node has done it, or has left the cluster."""
        envelope = {"verb": "forget", "node": node, "path": subject.path}
        envelope["subject"] = subject.to_text()
        await self._call(None, envelope, f"waits for the node {node} to purge", None)

    def _is_here(self, unit: str | None, path: str) -> bool:
        if unit is None:
            return not self._mail.wire.is_connected and self._runtime.can_reach(path)
        return self._home.has(unit)

    async def _visit(self, unit: str | None, path: str, work: Any, is_a_query: bool = False) -> Any:
        return await self._home.visit(
            unit, path, work, post=not is_a_query and unit in self._post.may_have_some
        )

    async def _repeatable(self, unit: str | None, handler: Handler, options: Options) -> Options:
        """With an id, by which the next owner knows it, and its reply."""
        step, id = options.step, options.message_id
        if unit is None or handler.kind == "query":
            await _flush(options)
            return attrs.evolve(options, step=None)
        if step is not None:
            step.fields["sent"] = True
            await step.journal.flush(begun=None if step.recorded else step)
            deaths.excuse(step.journal.ticket)
        return attrs.evolve(
            options, step=None, message_id=id or kinds.PASSING + self._storage.new_key()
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


async def _flush(options: Options) -> None:
    """What the message was computed from must be on disk before it leaves."""
    if options.step is not None:
        await options.step.journal.flush()
