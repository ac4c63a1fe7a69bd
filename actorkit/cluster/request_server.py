"""Answering other nodes' calls."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import anyio

from mailboxes import MailboxFull
from supervisors.utils import Watchable

from ..base import DataError, Deadlock, StreamRestarted
from ..codec import Json, chunk_type, encode_error, result_type
from ..core import Inbox, Message, Stream
from ..durable import Purger, Storage, Subject
from ..waitgraph import WaitNode, current_wait_node
from . import messages
from .channel import EnvelopeChannel
from .local_delivery import LocalDelivery, Moved

_MOST_SERVED = 20_000


class Served(Watchable):
    """One call. For an ask of a pool, it is also the message's reply, and needs no task."""

    told = False

    def __init__(self, server: RequestServer, envelope: Json) -> None:
        super().__init__()
        self._server, self.envelope = server, envelope
        self.id: str = envelope["call"]
        self.asker: str = envelope["from"]
        self.wanted: int | None = envelope.get("n")
        self.last: Json = None
        self.scope: anyio.CancelScope | None = None
        self.wait_node: WaitNode | None = None
        self.queued: tuple[Inbox, Message] | None = None
        self.is_cancelled = False

    def succeed(self, value: Any) -> None:
        assert self.queued is not None
        try:
            self.finish(value=self.encoded(self.queued[1], value, result_type))
        except DataError as error:
            self.fail(error)

    def fail(self, error: BaseException) -> None:
        self._server.storage.runtime.loop.scrub(error)
        self.finish(error=encode_error(self._server.storage.codec, error))

    def abandoned(self) -> bool:
        return self.is_cancelled

    def encoded(self, message: Message, value: object, type_of: Callable[[Any], Any]) -> Json:
        title = f"{self.envelope['path']}: the reply of {message.handler.name}"
        return self._server.storage.codec.encode(value, type_of(message.handler.function), title)

    def say(self, **answer: Json) -> None:
        self.last = {"verb": "answer", "call": self.id, "n": self.wanted, **answer}
        self.last["path"] = self.envelope["path"]  # A large answer is stored, and may be purged.
        self._server.channel.to_node(self.asker, self.last)

    def finish(self, **answer: Json) -> None:
        if self._server.served.get(self.id) is self:
            del self._server.served[self.id]
            self.say(**answer)

    def cancel(self, is_a_deadlock: bool) -> None:
        self.is_cancelled, wait = True, self.wait_node and self.wait_node.wait
        self._server.served.pop(self.id, None)
        if is_a_deadlock and wait and wait.breakable:  # That takes a durable ask back.
            wait.break_with(Deadlock("its asker was in a deadlock"))
        elif self.scope is not None:
            self.scope.cancel()
        elif self.queued is not None:
            self.queued[0].asker_left(self.queued[1], None)


class RequestServer:
    def __init__(self, storage: Storage, local: LocalDelivery, channel: EnvelopeChannel) -> None:
        self.storage, self._runtime, self._local, self.channel = (
            storage,
            storage.runtime,
            local,
            channel,
        )
        self.served: dict[str, Served] = {}

    def take(self, envelope: Json, unit: str | None) -> None:
        if (served := self.served.get(envelope["call"])) is not None:
            if served.last is not None and served.last["n"] == envelope.get("n"):
                self.channel.to_node(served.asker, served.last)
            served.wanted = max(served.wanted or 0, envelope["n"]) if "n" in envelope else None
            return served.notify()
        served = self.served[envelope["call"]] = Served(self, envelope)
        if len(self.served) > _MOST_SERVED:
            served.fail(
                MailboxFull(f"the node {self.channel.name} already serves {_MOST_SERVED:,} calls")
            )
        elif served.wanted:  # A stream that began on another node.
            served.finish(lost=True)
        elif not (unit is None and envelope["verb"] == "ask" and self._queue_at_once(served)):
            served.scope = anyio.CancelScope()
            self._runtime.start_soon(partial(self._serve, served, served.scope, unit))

    def cancel(self, envelope: Json) -> None:
        if (served := self.served.get(envelope["call"])) is not None:
            served.cancel(envelope["deadlock"] is True)

    def report(self, is_gone: Callable[[str], bool]) -> None:
        """Tell each asker that its calls are alive, and drop those of the dead."""
        calls: defaultdict[str, dict[str, bool]] = defaultdict(dict)
        for served in list(self.served.values()):
            if is_gone(served.asker):
                served.cancel(False)
            else:
                calls[served.asker][served.id] = (
                    served.wait_node is not None and served.wait_node.paused
                )
        for asker, own in calls.items():
            self.channel.to_node(asker, {"verb": "working", "calls": own})

    def _queue_at_once(self, served: Served) -> bool:
        envelope = served.envelope
        if (inbox := self._runtime.inboxes.get(envelope["path"])) is None or inbox.closed:
            return False
        try:
            message = messages.read(inbox, envelope["message"], "handler")
        except (ValueError, TypeError, LookupError):
            return False
        if message.options.message_id is not None or len(inbox.mailbox) >= inbox.mailbox.capacity:
            return False
        message.reply, served.queued = served, (inbox, message)
        return inbox.send_nowait(message)

    async def _serve(self, served: Served, scope: anyio.CancelScope, unit: str | None) -> None:
        served.wait_node, envelope = current_wait_node(), served.envelope
        with scope:
            try:
                if envelope["verb"] == "order":
                    order = envelope["path"], envelope["order"], envelope["argument"]
                    served.finish(value=await self._local.order(unit, *order))
                elif envelope["verb"] == "forget":
                    await self.storage.runtime.service(Purger).forget_here(
                        Subject.from_text(envelope["subject"])
                    )
                    served.finish(value=None)
                else:
                    work = partial(self._carry_out, served)
                    await self._local.visit(
                        unit, envelope["path"], work, outbox="query" not in envelope
                    )
            except Moved:
                served.finish(moved=True)
            except Exception as error:
                served.fail(error)

    async def _carry_out(self, served: Served, inbox: Inbox) -> None:
        verb, fields = served.envelope["verb"], served.envelope.get("message")
        try:
            message = messages.read(inbox, fields, *_KINDS[verb])
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            self.channel.refuse(error, inbox.path)
            raise DataError(f"{inbox.path} refuses the message: {error}") from None
        if verb == "tell":
            await inbox.send(message)
            served.finish(value=None)
        elif verb == "stream":
            async with Stream[Any](inbox, message) as chunks:
                await self._relay(served, message, chunks)
        else:
            served.finish(
                value=served.encoded(message, await self._local.ask(inbox, message), result_type)
            )

    async def _relay(self, served: Served, message: Message, chunks: Stream[Any]) -> None:
        """One chunk for each that is asked for, as a reader in this process would."""
        reading = aiter(chunks)
        while True:
            try:
                chunk = served.encoded(message, await anext(reading), chunk_type)
            except StopAsyncIteration:
                return served.finish(value=None, restarted=chunks.restarted)
            except StreamRestarted:
                served.say(chunk=None, again=True)
            else:
                served.say(chunk=chunk, restarted=chunks.restarted)
            while served.wanted == served.last["n"]:
                await served.changed()


_KINDS = {"tell": ("handler",), "ask": ("handler", "query"), "stream": ("stream",)}
