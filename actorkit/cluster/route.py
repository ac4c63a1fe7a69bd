"""The `Route` that sends to an actor or pool that may be on any node."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial
from typing import TypeVar

import anyio
import attrs
from anyio.lowlevel import checkpoint

from supervisors.lowlevel import current_incarnation

from ..base import DataError
from ..codec import Arguments, Json, chunk_type, decode_error, result_type
from ..core import (
    Chunks,
    ExitListener,
    Handler,
    Inbox,
    Method,
    Ref,
    Route,
    SendOptions,
    Signal,
    SignalKey,
    Unsubscribe,
    ask_inbox,
    router_of,
)
from ..durable import Storage, Subject
from ..journal import RESEND_PREFIX, step_of, stored_with
from ..store import ABSENT, Change, signal_fields
from .calls import RemoteCalls, RemoteStream
from .channel import EnvelopeChannel
from .envelopes import (
    AskRequest,
    CallAnswer,
    CommandRequest,
    ForgetRequest,
    Request,
    StreamRequest,
    TellRequest,
)
from .local_delivery import LocalDelivery, Moved
from .messages import encode_message, handler_for
from .outbox import SIGNALS, Outbox
from .placement import Placement
from .units import top_actor_of
from .watches import RemoteWatch

T = TypeVar("T")


class ClusterRoute(Route):
    """Throughout this class, a `unit` of None means that the path is a pool."""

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
        placement = self._placement
        if placement.offered.get(path) == "pool":
            return path in placement.pools or bool(placement.membership.others_offering(path))
        if (unit := placement.unit_of(path)) is None:
            return False
        # An actor and its children are always on one node, so they send to each other directly.
        incarnation = current_incarnation.get()
        sender = (
            ""
            if incarnation is None or incarnation.node.tree is not self._runtime
            else incarnation.node.path
        )
        return not f"{sender}/".startswith(f"{top_actor_of(path, unit)}/")

    def is_placed(self, path: str) -> bool:
        return self._placement.unit_of(path) is not None

    async def tell(self, ref: Ref[object], method: Method, arguments: Arguments) -> None:
        unit, path, options = self._placement.unit_of(ref.path), ref.path, ref._options

        async def tell_locally(inbox: Inbox) -> None:
            await inbox.send(inbox.make_message("handler", method, *arguments, options))

        handler = handler_for(path, method, arguments, "handler")
        if unit is None:
            options = await self._prepare_options(unit, handler, options)
            if options.timer is not None:  # Otherwise each setting could go to another node.
                if path not in self._placement.pools:
                    raise TypeError(f"{path} is a pool on other nodes: set its timers there")
                return await tell_locally(self._runtime.find(path))
        if self._is_local(unit, path):
            with suppress(Moved):
                return await self._with_local_inbox(unit, path, tell_locally)
        fields = encode_message(self._storage, path, handler, arguments, options)
        if unit is None:
            await self._call(None, TellRequest(path, fields), f"tells {path}", handler)
        else:
            await self._outbox.put(unit, path, fields, step_of(options))

    async def signal(self, ref: Ref[object], key: SignalKey, signal: Signal[T], value: T) -> None:
        unit, path = self._unit_of_actor(ref.path), ref.path
        fields = signal_fields(self._codec, path, signal, value, key[1])
        await self._outbox.put(unit, path, fields, step_of(ref._options))
        if self._local.holds(unit):
            with suppress(Exception):  # The signal is stored, so it will be delivered later.
                await self._outbox.deliver(unit, path + SIGNALS)

    async def ask(self, ref: Ref[object], method: Method, arguments: Arguments) -> object:
        unit, path, options = self._placement.unit_of(ref.path), ref.path, ref._options

        async def ask_locally(inbox: Inbox) -> object:
            message = inbox.make_message(handler.kind, method, *arguments, options)
            return await ask_inbox(inbox, message)

        handler = handler_for(path, method, arguments, "handler", "query")
        if is_query := handler.kind == "query":
            await checkpoint()  # Otherwise a polling loop would starve the actor that it polls.
        if step_of(options) is not None or (unit is not None and not is_query):
            options = await self._prepare_options(unit, handler, options)
        if self._is_local(unit, path):
            with suppress(Moved):
                return await self._with_local_inbox(unit, path, ask_locally, is_query)
        fields = encode_message(self._storage, path, handler, arguments, options)
        request = AskRequest(path, fields, is_query, after_tells=self._outbox.may_hold_tells(unit))
        return await self._call(unit, request, f"asks {path}.{handler.name}", handler)

    async def tell_stored(
        self,
        path: str,
        fields: Json,
        changes: Sequence[Change],
        tell_here: Callable[[Inbox], Awaitable[None]],
    ) -> None:
        unit = self._placement.unit_of(path)
        if self._is_local(unit, path):
            with suppress(Moved):
                return await self._with_local_inbox(unit, path, tell_here)
        if unit is None:
            await self._call(None, TellRequest(path, fields), f"tells {path}")
        else:
            await self._outbox.put(unit, path, fields, None, changes)

    async def ask_stored(
        self,
        path: str,
        fields: Json,
        handler: Handler,
        ask_here: Callable[[Inbox], Awaitable[object]],
    ) -> object:
        unit = self._placement.unit_of(path)
        if self._is_local(unit, path):
            with suppress(Moved):
                return await self._with_local_inbox(unit, path, ask_here)
        description = f"asks {path}.{fields['handler']}"
        request = AskRequest(path, fields, after_tells=self._outbox.may_hold_tells(unit))
        return await self._call(unit, request, description, handler)

    async def watch(self, ref: Ref[object], listener: ExitListener) -> Unsubscribe:
        self._unit_of_actor(ref.path)
        watch = RemoteWatch(self._storage, self._placement, self._calls, ref.path, listener)
        return await watch.start()

    @asynccontextmanager
    async def stream(
        self, ref: Ref[object], method: Method, arguments: Arguments
    ) -> AsyncIterator[Chunks[object]]:
        unit, path = self._placement.unit_of(ref.path), ref.path
        handler = handler_for(path, method, arguments, "stream")
        options = await self._prepare_options(unit, handler, ref._options)
        fields = encode_message(self._storage, path, handler, arguments, options)
        with ExitStack() as stack:
            chunks = RemoteStream(
                stack,
                self._calls,
                unit,
                StreamRequest(path, fields, after_tells=self._outbox.may_hold_tells(unit)),
                f"reads the stream {path}.{handler.name}",
                partial(self._decode_answer, path, handler),
            )
            chunks.open_call()
            yield chunks

    async def interrupt(self, ref: Ref[object], message_id: str | None) -> bool:
        if not self.is_placed(ref.path):
            return await super().interrupt(ref, message_id)
        return bool(await self.send_command(ref.path, "interrupt", message_id))

    async def stop(self, ref: Ref[object]) -> None:
        if not self.is_placed(ref.path):
            return await super().stop(ref)
        await self.send_command(ref.path, "stop")
        with anyio.move_on_after(self._placement.membership.lease):
            while self._placement.offered.get(ref.path) == "actor":
                await self._placement.changed()

    async def join(self, ref: Ref[object]) -> None:
        await (
            self.send_command(ref.path, "join") if self.is_placed(ref.path) else super().join(ref)
        )

    async def send_command(self, path: str, verb: str, argument: str | None = None) -> object:
        unit = self._unit_of_actor(path)
        if self._local.holds(unit):
            with suppress(Moved):
                return await self._local.run_command(unit, path, verb, argument)
        request = CommandRequest(path, verb, argument)
        return await self._call(unit, request, f"waits to {verb} {path}")

    async def forget(self, node: str, subject: Subject) -> None:
        """Return when the node has forgotten the subject, or has left the cluster."""
        request = ForgetRequest(node, subject.path, subject.to_text())
        await self._call(None, request, f"waits for the node {node} to purge")

    def _unit_of_actor(self, path: str) -> str:
        if (unit := self._placement.unit_of(path)) is None:
            raise TypeError(f"{path} is a pool across nodes, which takes only messages")
        return unit

    def _is_local(self, unit: str | None, path: str) -> bool:
        if unit is not None:
            return self._local.holds(unit)
        # NATS balances a pool's work. The local pool is used directly only while NATS is down.
        is_offline = not self._channel.connection.is_connected
        return is_offline and router_of(self._runtime).can_reach(path)

    async def _with_local_inbox(
        self,
        unit: str | None,
        path: str,
        work: Callable[[Inbox], Awaitable[T]],
        is_query: bool = False,
    ) -> T:
        return await self._local.with_inbox(
            unit, path, work, outbox_first=not is_query and self._outbox.may_hold_tells(unit)
        )

    async def _prepare_options(
        self, unit: str | None, handler: Handler, options: SendOptions
    ) -> SendOptions:
        """Store the sender's steps, because the message may have been computed from them.

        A message to an actor also gets an id. If the message is sent again, the actor's next
        owner uses the id to recognise the message and find its reply.
        """
        step, id = step_of(options), options.message_id
        if unit is None or handler.kind == "query":
            if step is not None:
                await step.journal.flush()
            return stored_with(options)
        if step is not None:
            step.sent = True
            await step.journal.flush(begun=None if step.recorded else step)
            step.journal.owner.reset_crash_count()
        return attrs.evolve(
            stored_with(options), message_id=id or RESEND_PREFIX + self._storage.new_key()
        )

    async def _call(
        self, unit: str | None, request: Request, description: str, handler: Handler | None = None
    ) -> object:
        with self._calls.open_call(unit, request, description) as call:
            return self._decode_answer(request.path, handler, await self._calls.send_and_wait(call))

    def _decode_answer(self, path: str, handler: Handler | None, answer: CallAnswer) -> object:
        if answer.error is not ABSENT:
            raise decode_error(self._codec, answer.error, () if handler is None else handler.raises)
        if answer.value is ABSENT and (handler is None or answer.chunk is ABSENT):
            raise DataError(f"the answer from {path} has no value")
        if handler is None or answer.value is None:
            return answer.value
        title = f"{path}: the reply of {handler.name}"
        if answer.chunk is not ABSENT:
            return self._codec.decode(answer.chunk, chunk_type(handler.function), title)
        return self._codec.decode(answer.value, result_type(handler.function), title)
