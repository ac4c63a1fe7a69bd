"""Holds each message whose handler has a `when` condition, for as long as that is false."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator
from itertools import islice
from typing import Protocol

from mailboxes import Mailbox, MailboxClosed, MailboxEmpty, MailboxFull

from ..base import Sliced
from .handlers import Condition, Handler
from .message import ActorMessage

_MAX_HELD = 100_000
_TESTS_IN_A_SLICE = 500

_Released = tuple[int, ActorMessage, Exception | None]
"""A held message's number, the message, and the error if its condition has raised one."""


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

    def oldest_first(self, handler: Handler) -> Iterator[tuple[ActorMessage, int]]:
        """Yield a handler's messages with their numbers. Messages may come and go meanwhile."""
        messages, last = self.by_handler.get(handler) or OrderedDict(), 0
        # One of the oldest messages is usually the answer, so all the others are copied only later.
        for count in (1, _TESTS_IN_A_SLICE, None):
            for message in list(islice(messages, count)):
                if (number := messages.get(message, 0)) > last:
                    yield message, (last := number)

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
        self._search: Sliced[ActorMessage] | None = None
        """A search for the next message that was too long for one call of `get_nowait`."""
        self._tests_left = 0
        held.remove_queue(path)
        held.queues[path] = self
        held.unchecked.add(self)

    def __len__(self) -> int:
        """This is 0 only if there is nothing to try."""
        return len(self._inbox.mailbox) or int(bool(self._held) and self in self._held.unchecked)

    def get_nowait(self) -> ActorMessage:
        """If this raises `MailboxEmpty` and the length is not 0, let others run and call again."""
        search, self._search = self._search or self._find_next(), None
        self._tests_left = _TESTS_IN_A_SLICE
        try:
            next(search)
        except StopIteration as end:
            self._held.unchecked.add(self)  # The turn may change the scratchpad.
            message: ActorMessage = end.value
            return message
        except (MailboxEmpty, MailboxClosed):
            self._inbox.notify()  # A closing system may be waiting for this check.
            raise
        self._search = search
        raise MailboxEmpty("the search for a message has paused")

    def _find_next(self) -> Sliced[ActorMessage]:
        held, ever_held = self._held, self._held.ever_held
        if held and self in held.unchecked and (message := (yield from self._first_released())):
            return message
        if held.ever_held == ever_held:  # Otherwise another worker has held more meanwhile.
            held.unchecked.discard(self)
        while (message := self._next_from_the_mailbox()) is None:
            if self._tests_left <= 0:
                raise MailboxEmpty("the next call goes on with the rest of the mailbox")
        return message

    def _first_released(self) -> Sliced[ActorMessage | None]:
        # A turn that was cut off must run next, from the scratchpad that it began with.
        if (head := next(self._inbox.mailbox.queued(), None)) and self._inbox.skips_condition(head):
            return None
        while released := (yield from self._released_of_each_handler()):
            _, message, error = min(released, key=lambda each: each[0])
            if self._held.remove(message):  # Otherwise it was withdrawn or taken during a pause.
                return message if error is None else _failing(message, error)
        return None

    def _released_of_each_handler(self) -> Sliced[list[_Released]]:
        """For each handler, find the oldest held message whose condition is no longer false."""
        released: list[_Released] = []
        for handler in list(self._held.by_handler):
            assert handler.when is not None
            for message, number in self._held.oldest_first(handler):
                if (outcome := self._test(handler.when, message)) is not False:
                    released.append((number, message, None if outcome is True else outcome))
                    break
                if not handler.when.takes_arguments:
                    break  # The answer is the same for all the handler's messages.
                if self._tests_left <= 0:
                    yield
        return released

    def _next_from_the_mailbox(self) -> ActorMessage | None:
        """Take one message. Return None if it is now held, or if nobody wants it any more."""
        inbox, held = self._inbox, self._held
        message = inbox.mailbox.get_nowait()
        if (condition := message.handler.when) is None or inbox.skips_condition(message):
            return message
        if message.reply is not None and message.reply.abandoned():
            return None
        if (outcome := self._test(condition, message)) is not False:
            return message if outcome is True else _failing(message, outcome)
        if len(held) >= _MAX_HELD:
            return _failing(message, MailboxFull(f"{inbox.path} holds {_MAX_HELD:,} messages"))
        held.add(message)
        # In a pool, the condition may be true for another worker.
        held.unchecked.update(queue for queue in held.queues.values() if queue is not self)
        inbox.message_was_held()
        return None

    def _test(self, condition: Condition, message: ActorMessage) -> bool | Exception:
        self._tests_left -= 1
        try:
            return bool(condition.holds(self._actor, message.args, message.kwargs))
        except Exception as error:
            return error


def _failing(message: ActorMessage, error: Exception) -> ActorMessage:
    """Make the message's turn raise the error, which then takes the path of any failed turn."""
    message.handler = message.handler.raising(error, is_declared=isinstance(error, MailboxFull))
    return message
