"""The serving side of a call from another node."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import partial

import anyio

from mailboxes import MailboxFull
from supervisors.utils import Watchable

from ..base import DataError, Deadlock, Exit, StreamRestarted
from ..codec import Json, TypeHint, chunk_type, encode_error, result_type
from ..core import ActorMessage, Inbox, Method, Stream, ask_inbox
from ..durable import Purger, Storage, Subject
from ..waitgraph import WaitNode, current_wait_node
from .channel import EnvelopeChannel
from .envelopes import (
    AskRequest,
    CallAnswer,
    CallCancellation,
    CallsInProgress,
    CommandRequest,
    ForgetRequest,
    MessageRequest,
    Request,
    StreamRequest,
    TellRequest,
    WatchRequest,
)
from .local_delivery import LocalDelivery, Moved
from .messages import decode_message
from .reusable_tasks import ReusableTasks

_MAX_SERVED = 20_000


class ServedCall(Watchable):
    """For an ask to a pool, this is also the message's `ReplyTarget`, which saves a task."""

    told = False

    def __init__(self, server: RequestServer, request: Request) -> None:
        super().__init__()
        self._server, self.request = server, request
        self.wanted_chunk = request.chunk_number
        self.last_answer: CallAnswer | None = None
        self.scope: anyio.CancelScope | None = None
        self.wait_node: WaitNode | None = None
        self.queued: tuple[Inbox, ActorMessage] | None = None
        self._is_cancelled = False

    def succeed(self, value: object) -> None:
        assert self.queued is not None
        try:
            self.finish(value=self.encode(self.queued[1], value, result_type))
        except DataError as error:
            self.fail(error)

    def fail(self, error: BaseException) -> None:
        self._server.storage.runtime.loop.scrub(error)
        self.finish(error=encode_error(self._server.storage.codec, error))

    def abandoned(self) -> bool:
        return self._is_cancelled

    def encode(
        self, message: ActorMessage, value: object, type_of: Callable[[Method], TypeHint]
    ) -> Json:
        title = f"{self.request.path}: the reply of {message.handler.name}"
        return self._server.storage.codec.encode(value, type_of(message.handler.function), title)

    def answer(self, **fields: Json) -> None:
        request = self.request
        self.last_answer = CallAnswer(request.call, self.wanted_chunk, path=request.path, **fields)
        self._server.channel.to_node(request.sender, self.last_answer)

    def has_answered(self, chunk_number: int | None) -> bool:
        return self.last_answer is not None and self.last_answer.chunk_number == chunk_number

    async def wait_for_next_request(self) -> None:
        while self.has_answered(self.wanted_chunk):
            await self.changed()

    def finish(self, **fields: Json) -> None:
        if self._server.served.get(self.request.call) is self:
            del self._server.served[self.request.call]
            self.answer(**fields)

    def cancel(self, *, is_deadlock: bool = False) -> None:
        self._is_cancelled, wait = True, self.wait_node and self.wait_node.wait
        self._server.served.pop(self.request.call, None)
        if is_deadlock and wait and wait.breakable:
            # Unlike a cancellation, this withdraws a durable ask.
            wait.break_with(Deadlock("its asker was in a deadlock"))
        elif self.scope is not None:
            self.scope.cancel()
        elif self.queued is not None:
            self.queued[0].asker_left(self.queued[1], None)


class RequestServer:
    def __init__(self, storage: Storage, local: LocalDelivery, channel: EnvelopeChannel) -> None:
        self.storage, self._runtime = storage, storage.runtime
        self._local, self.channel = local, channel
        self.served: dict[str, ServedCall] = {}
        self._ask_tasks = ReusableTasks(self._runtime)

    def close(self) -> None:
        for served in list(self.served.values()):
            served.cancel()
        self._ask_tasks.close()

    def on_request(self, request: Request, unit: str | None) -> None:
        """A repeated request asks for a stream's next chunk, or for an answer that was lost."""
        if (served := self.served.get(request.call)) is not None:
            number = request.chunk_number
            if served.last_answer is not None and served.has_answered(number):
                self.channel.to_node(served.request.sender, served.last_answer)
            served.wanted_chunk = None if number is None else max(served.wanted_chunk or 0, number)
            return served.notify()
        served = self.served[request.call] = ServedCall(self, request)
        if len(self.served) > _MAX_SERVED:
            served.fail(
                MailboxFull(f"the node {self.channel.name} already serves {_MAX_SERVED:,} calls")
            )
        elif served.wanted_chunk:  # The stream began on another node.
            served.finish(lost=True)
        elif not (
            unit is None and isinstance(request, AskRequest) and self._try_queue(served, request)
        ):
            served.scope = anyio.CancelScope()
            # A query runs the user's code in the serving task, so it gets a fresh context.
            only_waits = isinstance(request, AskRequest) and not request.query
            tasks = self._ask_tasks if only_waits else self._runtime
            tasks.start_soon(partial(self._serve, served, served.scope, unit))

    def on_cancellation(self, cancellation: CallCancellation) -> None:
        if (served := self.served.get(cancellation.call)) is not None:
            served.cancel(is_deadlock=cancellation.deadlock is True)

    def report_progress(self, is_dead: Callable[[str], bool]) -> None:
        """Tell each calling node which of its calls are running, and cancel dead nodes' calls."""
        calls: defaultdict[str, dict[str, bool]] = defaultdict(dict)
        for id, served in list(self.served.items()):
            if is_dead(caller := served.request.sender):
                served.cancel()
            else:
                calls[caller][id] = served.wait_node is not None and served.wait_node.paused
        for caller, own in calls.items():
            self.channel.to_node(caller, CallsInProgress(own))

    def _try_queue(self, served: ServedCall, request: AskRequest) -> bool:
        """The fast path of an ask to a pool. If it returns False, `_serve` handles the request."""
        if (inbox := self._runtime.inboxes.get(request.path)) is None or inbox.closed:
            return False
        try:
            message = decode_message(inbox, request.message, "handler")
        except (ValueError, TypeError, LookupError):
            return False
        if message.options.timer is not None:
            return False
        if message.options.message_id is not None or len(inbox.mailbox) >= inbox.mailbox.capacity:
            return False
        message.reply, served.queued = served, (inbox, message)
        return inbox.send_nowait(message)

    async def _serve(self, served: ServedCall, scope: anyio.CancelScope, unit: str | None) -> None:
        served.wait_node, request = current_wait_node(), served.request
        with scope:
            try:
                if isinstance(request, CommandRequest):
                    order = request.path, request.order, request.argument
                    served.finish(value=await self._local.run_command(unit, *order))
                elif isinstance(request, ForgetRequest):
                    subject = Subject.from_text(request.subject)
                    await self._runtime.service(Purger).forget_here(subject)
                    served.finish(value=None)
                elif isinstance(request, WatchRequest):
                    await self._serve_watch(served, unit)
                else:
                    work = partial(self._deliver, served, request)
                    outbox_first = self._local.may_overtake_tells(request)
                    await self._local.with_inbox(
                        unit, request.path, work, outbox_first=outbox_first
                    )
            except Moved:
                served.finish(moved=True)
            except Exception as error:
                served.fail(error)

    async def _serve_watch(self, served: ServedCall, unit: str | None) -> None:
        async with self._local.watching(unit, served.request.path) as wait_for_exit:
            served.answer(chunk=None)
            await served.wait_for_next_request()
            served.answer(chunk=self.storage.codec.encode(await wait_for_exit(), Exit, "an exit"))
        await served.wait_for_next_request()  # The caller ends the call once it has the exit.
        served.finish(value=None)

    async def _deliver(self, served: ServedCall, request: MessageRequest, inbox: Inbox) -> None:
        try:
            message = decode_message(inbox, request.message, *request.handler_kinds)
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            self.channel.refuse(error, inbox.path)
            raise DataError(f"{inbox.path} refuses the message: {error}") from None
        if isinstance(request, TellRequest):
            await inbox.send(message)
            served.finish(value=None)
        elif isinstance(request, StreamRequest):
            async with Stream[object](inbox, message) as chunks:
                await _relay(served, message, chunks)
        else:
            reply = await ask_inbox(inbox, message)
            served.finish(value=served.encode(message, reply, result_type))


async def _relay(served: ServedCall, message: ActorMessage, chunks: Stream[object]) -> None:
    """Read each chunk only when the remote reader asks for it, as a local reader would."""
    reading = aiter(chunks)
    while True:
        try:
            chunk = served.encode(message, await anext(reading), chunk_type)
        except StopAsyncIteration:
            return served.finish(value=None, restarted=chunks.restarted)
        except StreamRestarted:
            served.answer(chunk=None, again=True)
        else:
            served.answer(chunk=chunk, restarted=chunks.restarted)
        await served.wait_for_next_request()
