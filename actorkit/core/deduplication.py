"""Message ids: a repeated id is one message, and everyone who asks gets its one outcome."""

from __future__ import annotations

from collections import OrderedDict

from ..values import isolate
from .message import ActorMessage, ReplyTarget
from .pending_ask import PendingAsk

_IDS_REMEMBERED = 10_000


class SharedReply:
    """The reply of a message that has an id."""

    def __init__(self, deduplicator: Deduplicator, message: ActorMessage) -> None:
        self._deduplicator = deduplicator
        self.message_id = message.options.message_id
        self.handler = message.handler
        self.message: ActorMessage | None = message
        """None once the message has been handled."""
        self.told = message.reply is None
        self.askers: list[ReplyTarget] = [] if message.reply is None else [message.reply]
        self._value: object = None
        self._error: BaseException | None = None

    def succeed(self, value: object) -> None:
        self._value = value
        self._finish()

    def fail(self, error: BaseException) -> None:
        self._error, self._traceback = error, error.__traceback__
        self._finish()

    def abandoned(self) -> bool:
        return not self.told and all(asker.abandoned() for asker in self.askers)

    def join(self, asker: ReplyTarget | None) -> None:
        if asker is None:
            self.told = True
        elif self.message is None:
            self._answer(asker)
        else:
            assert isinstance(asker, PendingAsk)
            asker.message = self.message
            self.askers = [*(other for other in self.askers if not other.abandoned()), asker]

    def _finish(self) -> None:
        self.message = None
        self._deduplicator.finish(self)
        for asker in self.askers:
            self._answer(asker)
        self.askers = []

    def _answer(self, asker: ReplyTarget) -> None:
        if self._error is None:
            asker.succeed(isolate(self._value))
        else:
            asker.fail(self._error.with_traceback(self._traceback))  # Raising adds frames.


class Deduplicator:
    def __init__(self, path: str) -> None:
        self._path = path
        self._open: dict[str | None, SharedReply] = {}
        self._finished: OrderedDict[str | None, SharedReply] = OrderedDict()

    def knows(self, message: ActorMessage) -> bool:
        message_id = message.options.message_id
        if (shared := self._open.get(message_id)) is not None:
            return not shared.abandoned()  # An abandoned message is about to be withdrawn.
        return message_id in self._finished

    def join(self, message: ActorMessage) -> None:
        """Attach the sender to the first message with this id."""
        message_id = message.options.message_id
        shared = self._open.get(message_id) or self._finished[message_id]
        if shared.handler is not message.handler or message.handler.kind == "stream":
            raise ValueError(
                f"{self._path}: the message_id {message_id!r} was already used for"
                f" {shared.handler.name}; give this message another"
            )
        shared.join(message.reply)

    def open(self, message: ActorMessage) -> None:
        message.reply = self._open[message.options.message_id] = SharedReply(self, message)

    def unfinished(self, message_id: str) -> ActorMessage | None:
        shared = self._open.get(message_id)
        return None if shared is None else shared.message

    def forget(self, message: ActorMessage) -> None:
        if self._open.get(message.options.message_id) is message.reply is not None:
            del self._open[message.options.message_id]

    def finish(self, shared: SharedReply) -> None:
        if self._open.get(shared.message_id) is shared:
            self._finished[shared.message_id] = self._open.pop(shared.message_id)
            if len(self._finished) > _IDS_REMEMBERED:
                self._finished.popitem(last=False)
