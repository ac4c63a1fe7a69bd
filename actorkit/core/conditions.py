"""Holds each message whose handler has a `when` condition, for as long as that is false."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator
from typing import Protocol

from mailboxes import Mailbox, MailboxClosed, MailboxEmpty, MailboxFull

from .handlers import Condition, Handler
from .message import ActorMessage

_MAX_HELD = 100_000


class ConditionalInbox(Protocol):
    """What this module needs from an `Inbox`."""

    path: str
    mailbox: Mailbox[ActorMessage]

    def skips_condition(self, message: ActorMessage) -> bool: ...

    def message_was_held(self) -> None: ...

    def notify(self) -> None: ...


class HeldMessages:
    """The messages that one inbox holds, by handler and oldest first."""

    def __init__(self) -> None:
        self.by_handler: dict[Handler, OrderedDict[ActorMessage, int]] = {}
        """Each message has its number among all the messages that were ever held."""
        self.ever_held = self._count = 0
        self.unchecked: set[ConditionalQueue] = set()
        """The queues of the turn loops that have to try the held messages again."""
        self.queues: dict[str, ConditionalQueue] = {}

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[ActorMessage]:
        return (message for messages in self.by_handler.values() for message in messages)

    def __contains__(self, message: ActorMessage) -> bool:
        return message in self.by_handler.get(message.handler, ())

    def add(self, message: ActorMessage) -> None:
        self.ever_held, self._count = self.ever_held + 1, self._count + 1
        self.by_handler.setdefault(message.handler, OrderedDict())[message] = self.ever_held

    def remove(self, message: ActorMessage) -> bool:
        if message not in self:
            return False
        del self.by_handler[message.handler][message]
        if not self.by_handler[message.handler]:
            del self.by_handler[message.handler]
        self._count -= 1
        return True

    def take_all(self) -> Iterator[ActorMessage]:
        """Remove all the messages at once. The caller may pause while it iterates over them."""
        groups, self.by_handler, self._count = self.by_handler.values(), {}, 0
        return (group.popitem(last=False)[0] for group in groups for _ in range(len(group)))

    def remove_queue(self, path: str) -> None:
        if (queue := self.queues.pop(path, None)) is not None:
            self.unchecked.discard(queue)

    def describe(self) -> list[str]:
        return [
            f"holds {len(messages):,} message{'s' * (len(messages) > 1)} for {handler.name}"
            f" until its condition at {handler.when} is true"
            for handler, messages in self.by_handler.items()
        ]


class ConditionalQueue:
    """Stands in for the mailbox in one turn loop, and gives only the messages that may run now.

    An actor without conditions reads its mailbox directly, and so pays nothing for this.
    """

    def __init__(
        self, inbox: ConditionalInbox, held: HeldMessages, path: str, actor: object
    ) -> None:
        self._inbox, self._held, self._actor = inbox, held, actor
        held.remove_queue(path)
        held.queues[path] = self
        held.unchecked.add(self)

    def __len__(self) -> int:
        """This is 0 only if there is nothing to try."""
        return len(self._inbox.mailbox) or int(bool(self._held) and self in self._held.unchecked)

    def get_nowait(self) -> ActorMessage:
        held = self._held
        message = self._first_released() if held and self in held.unchecked else None
        held.unchecked.discard(self)
        try:
            message = message or self._next_from_the_mailbox()
        except (MailboxEmpty, MailboxClosed):
            self._inbox.notify()  # A closing system may be waiting for this check.
            raise
        held.unchecked.add(self)  # The turn may change the scratchpad.
        return message

    def _first_released(self) -> ActorMessage | None:
        # A turn that was cut off must run next, from the scratchpad that it began with.
        if (head := next(self._inbox.mailbox.queued(), None)) and self._inbox.skips_condition(head):
            return None
        released: list[tuple[int, ActorMessage, Exception | None]] = []
        for handler, messages in self._held.by_handler.items():
            assert handler.when is not None
            for message, number in messages.items():
                if (outcome := self._test(handler.when, message)) is not False:
                    released.append((number, message, None if outcome is True else outcome))
                    break
                if not handler.when.takes_arguments:
                    break  # The answer is the same for all the handler's messages.
        if not released:
            return None
        _, message, error = min(released, key=lambda each: each[0])
        self._held.remove(message)
        return message if error is None else _failing(message, error)

    def _next_from_the_mailbox(self) -> ActorMessage:
        inbox, held = self._inbox, self._held
        while True:
            message = inbox.mailbox.get_nowait()
            if (condition := message.handler.when) is None or inbox.skips_condition(message):
                return message
            if message.reply is not None and message.reply.abandoned():
                continue
            if (outcome := self._test(condition, message)) is not False:
                return message if outcome is True else _failing(message, outcome)
            if len(held) >= _MAX_HELD:
                return _failing(message, MailboxFull(f"{inbox.path} holds {_MAX_HELD:,} messages"))
            held.add(message)
            # In a pool, the condition may be true for another worker.
            held.unchecked.update(queue for queue in held.queues.values() if queue is not self)
            inbox.message_was_held()

    def _test(self, condition: Condition, message: ActorMessage) -> bool | Exception:
        try:
            return bool(condition.holds(self._actor, message.args, message.kwargs))
        except Exception as error:
            return error


def _failing(message: ActorMessage, error: Exception) -> ActorMessage:
    """Make the message's turn raise the error, which then takes the path of any failed turn."""
    message.handler = message.handler.raising(error, is_declared=isinstance(error, MailboxFull))
    return message
