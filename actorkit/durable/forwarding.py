"""Forwarding by a durable actor.

The turn's commit keeps the original message in the store, and adds a `ForwardRecord` to it. Its
handler never runs again. Instead, each start of the actor resumes the delivery, until the original
message has an outcome. The delivery has only the stored form, in which a handler is a name.

A durable target handles the message exactly once, because of one of two precautions:

- If nobody can want the outcome, the target stores its message and deletes the original together.
- Otherwise the message has an id, under which the target keeps the reply until it is collected.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

import anyio
import attrs

from ..base import ActorStopped, DataError, StoreError
from ..codec import Arguments, Json, encode_arguments, encode_error, result_type
from ..core import (
    LOCAL_ROUTE,
    ActorMessage,
    Forward,
    Forwarding,
    Handler,
    Inbox,
    Method,
    Ref,
    TurnLoop,
    ask_inbox,
    is_about_to_stop,
    router_of,
)
from ..journal import DURABLE_ASK_PREFIX, stored_with
from ..store import Change, Conflict, Expect, Record, Rejected, kinds
from .dead_letters import DeadLetterStore, letter_record
from .inbox import MESSAGE_IS_KEPT, DurableInbox
from .message_records import ForwardRecord, MessageRecord, check_options, message_from
from .stored_message import StoredMessage, stored_message_of

_RETRY_SECONDS = 1.0


class StoredForward(Forward):
    def __init__(
        self, turn_loop: TurnLoop, target: Ref[Any], method: Method, arguments: Arguments
    ) -> None:
        super().__init__(turn_loop, target, method, arguments)
        assert turn_loop.message is not None
        stored, options = stored_message_of(turn_loop.message), target._options
        title, origin = f"{target.path}.{self.handler.name}", turn_loop.message.as_origin()
        check_options(title, options)
        if stored.inbox.storage.cluster is None and target._route is not LOCAL_ROUTE:
            raise TypeError(f"{title} is behind a custom route, where no durable actor can forward")
        message = MessageRecord(
            self.handler.stable_name,
            encode_arguments(stored.inbox.storage.codec, title, self.handler.function, arguments),
            turn_loop.runtime.now(),
            origin=None if origin is None else [*origin[:4]],
            priority=options.priority,
            session=options.session or None,
            id=options.message_id,
        )
        stored.pending_forward = ForwardRecord(target.path, message.to_json())

    def start(self, message: ActorMessage) -> Forwarding:
        forwarding = StoredForwarding(stored_message_of(message), self.handler)
        forwarding.start()
        return forwarding


class _SuspendOnClose:
    """Ends the deliveries of a stopped actor. Its next start resumes them."""

    def __init__(self, inbox: DurableInbox) -> None:
        self._inbox = inbox

    def close(self) -> None:
        for stored in list(self._inbox.needing_actor):
            if isinstance(forwarding := stored.message.consumer, StoredForwarding):
                forwarding.suspend()


class StoredForwarding(Forwarding):
    def __init__(self, stored: StoredMessage, target_handler: Handler | None = None) -> None:
        """`target_handler` is None if an earlier start of the actor has committed the turn."""
        super().__init__(stored.inbox.turn_loop, stored.message)
        self._stored, self._inbox, self._storage = stored, stored.inbox, stored.inbox.storage
        forward = ForwardRecord.from_json(stored.record.forward)
        self._target, self._record = forward.to, MessageRecord.from_json(forward.message)
        self._is_resumed = target_handler is None
        self._reply_handler = target_handler or stored.message.handler
        """Its signature gives the type of a reply that comes from another node."""
        self._own_id = f"{DURABLE_ASK_PREFIX}{stored.turn}/forward"
        self._target_has_message = False
        self._inbox.extension(_SuspendOnClose)

    def start(self) -> None:
        super().start()
        if self._inbox.closed:
            self.suspend()

    def suspend(self) -> None:
        self.interrupt()
        if not self._stored.is_ending:
            text = f"{self.path} stopped before {self._target} answered its forwarded message"
            self._inbox.undeliverable(self.message, ActorStopped(text, self.path))

    def is_told(self) -> bool:
        return self._stored.record.told

    def delays_closing(self) -> bool:
        return not self.wait_node.paused and super().delays_closing()

    def _is_handed_over(self) -> bool:
        """Whether nobody can want the outcome, so that the target simply takes the message."""
        return self.is_told() and self._stored.id is None

    async def _wait_for_target(self) -> None:
        await anyio.lowlevel.checkpoint_if_cancelled()
        if self._is_resumed or self.message.began_elsewhere:
            router = router_of(self.runtime)
            await router.wait_until_respawned(self._target, self._inbox, self.wait_node)

    async def _deliver(self) -> None:
        await anyio.lowlevel.checkpoint_if_cancelled()
        result, error = None, None
        try:
            result = await self._send_until_answered()
        except Exception as failure:
            error = failure
            # A shutdown may stop the target first. That is not the outcome of the message.
            while is_about_to_stop(self.turn_loop.node):  # noqa: ASYNC110 (no event marks its end)
                await anyio.sleep(_RETRY_SECONDS)
        self._mark_sent()
        await self._despite_outages(partial(self._finish, result, error))

    async def _send_until_answered(self) -> object:
        """A durable target that stops keeps the message, and answers it after its next start."""
        while True:
            try:
                return await self._send()
            except ActorStopped as error:
                if error.path != self._target or not str(error).endswith(MESSAGE_IS_KEPT):
                    raise
                self._target_has_message, router = True, router_of(self.runtime)
                await router.wait_until_known(self._target, self.wait_node)
                if not router.is_known(self._target):
                    raise

    async def _send(self) -> object:
        record = self._record
        if self._is_handed_over():
            await self._despite_outages(self._hand_over)
            return None
        record = attrs.evolve(record, id=record.id or self._own_id)
        if self.is_told() and not self._is_pool_across_nodes():
            await self._despite_outages(partial(self._tell, record, ()))
        self._mark_sent()
        if (cluster := self._storage.cluster) is None or not self._is_remote():
            return await self._ask_here(record, await self._local_inbox())
        ask_here = partial(self._ask_here, record)
        return await cluster.ask_stored(
            self._target, record.to_json(), self._reply_handler, ask_here
        )

    async def _hand_over(self) -> None:
        """The `Expect` fails if another start of this actor has delivered the message already."""
        own: Record | None = self._stored.as_record()
        while own is not None:
            try:
                changes: list[Change] = [Expect(*own[:4]), kinds.delete_one(*own[:3])]
                return await self._tell(self._record, changes)
            except Conflict:
                own = await self._storage.get(*own[:3])

    async def _tell(self, record: MessageRecord, changes: Sequence[Change]) -> None:
        async def tell_here(inbox: Inbox) -> None:
            message = self._message_for(inbox, record)
            message.options = stored_with(message.options, None, *changes)
            await inbox.send(message)

        if (cluster := self._storage.cluster) is None or not self._is_remote():
            await tell_here(await self._local_inbox())
        else:
            await cluster.tell_stored(self._target, record.to_json(), changes, tell_here)
        self._target_has_message = True
        self._mark_sent()

    async def _ask_here(self, record: MessageRecord, inbox: Inbox) -> object:
        return await ask_inbox(inbox, self._message_for(inbox, record))

    def _message_for(self, inbox: Inbox, record: MessageRecord) -> ActorMessage:
        message = message_from(inbox, record, ["handler"])
        if message.origin is not None:
            message.origin = message.origin._replace(first_serial=self.message.first_serial)
        return message

    async def _local_inbox(self) -> Inbox:
        return await Ref(self.runtime, self._target)._reach(patience=0)

    def _is_remote(self) -> bool:
        return router_of(self.runtime).route_to(self._target) is not LOCAL_ROUTE

    def _is_pool_across_nodes(self) -> bool:
        """Each node of such a pool has its own message ids, so it must get only one message."""
        return self._is_remote() and not Ref(self.runtime, self._target)._is_placed()

    async def _finish(self, result: object, error: Exception | None) -> None:
        """Store the outcome, and then give it to the askers."""
        stored, codec = self._stored, self._storage.codec
        await anyio.lowlevel.checkpoint_if_cancelled()
        value: Json = None
        if error is None and stored.id is not None:
            try:
                hint = result_type(self.message.handler.function)
                value = codec.encode(result, hint, f"{self.name}: the forwarded reply")
            except DataError as failure:
                error = failure
        if error is None:
            reply = stored.reply_record(value=value)
        else:
            self.runtime.loop.scrub(error)
            reply = stored.reply_record(error=encode_error(codec, error))
        changes: list[Change] = []
        if self._record.id is None and not self._is_handed_over():
            changes.append(
                kinds.delete_one(self._target, kinds.REPLY, kinds.reply_key(self._own_id))
            )
        letter = None
        if error is not None and stored.told and not self._target_has_message:
            # The letter is for the target, so that a retry does not repeat the committed turn.
            id, fields = self._storage.new_key(), self._record.to_json()
            changes.append(letter := letter_record(self._storage, id, self._target, fields, error))
        try:
            await stored.write_outcome(reply, changes).wait()
        except Rejected:
            await stored.write_outcome(None).wait()
        self._inbox.close_stored_message(stored, reply)
        if error is None:
            stored.succeed(result)
        else:
            if letter is not None:
                self.runtime.service(DeadLetterStore).announce(letter, self.message)
            stored.fail(error)
        self._inbox.update_idle_state()

    async def _despite_outages(self, write: Callable[[], Awaitable[None]]) -> None:
        """Repeat a write until the store works. A message that it can never accept is an error."""
        while True:
            try:
                return await write()
            except StoreError as error:
                if isinstance(error, Rejected) and not self.is_sent:
                    raise
            await anyio.sleep(_RETRY_SECONDS)
