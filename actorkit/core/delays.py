"""Messages that are not due yet."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from itertools import chain
from typing import Protocol

from mailboxes import Mailbox, MailboxClosed, MailboxFull

from ..base import Loop
from .message import ActorMessage
from .timers import Alarm, Timers

_MOST_DELAYED = 100_000


class Delays(ABC):
    """The delayed messages of one inbox. Each goes into the mailbox when its delay ends."""

    def __init__(self, path: str) -> None:
        self._path = path

    def hold(self, message: ActorMessage) -> None:
        """Delay a new message, or raise `MailboxFull`."""
        if self.count() >= _MOST_DELAYED:
            raise MailboxFull(f"{self._path} already has {_MOST_DELAYED:,} delayed messages")
        self.restore(message)

    @abstractmethod
    def count(self) -> int: ...

    @abstractmethod
    def restore(self, message: ActorMessage) -> None:
        """Delay a message that was accepted before, even if that exceeds the limit."""

    @abstractmethod
    def release(self, message: ActorMessage) -> bool:
        """Remove the message, and return whether it was here."""

    @abstractmethod
    def release_all(self) -> Iterator[ActorMessage]:
        """Remove all the messages at once. The caller may pause while it iterates over them."""


class DelayingInbox(Protocol):
    """What this module needs from an `Inbox`."""

    path: str
    mailbox: Mailbox[ActorMessage]

    def enqueue(self, message: ActorMessage) -> bool: ...

    def room_was_taken(self) -> None: ...

    def undeliverable(self, message: ActorMessage, error: BaseException) -> None: ...


class DelayRuntime(Protocol):
    loop: Loop
    timers: Timers

    def start_soon(self, function: Callable[[], Awaitable[None]]) -> None: ...


class PlainDelays(Delays):
    """The delays of an actor that is not durable. Each message has an alarm of its own."""

    def __init__(self, inbox: DelayingInbox, runtime: DelayRuntime) -> None:
        super().__init__(inbox.path)
        self._inbox, self._runtime, self._timers = inbox, runtime, runtime.timers
        self._not_due: dict[ActorMessage, Alarm] = {}
        self._overdue: dict[ActorMessage, None] = {}
        """The messages that are due, and wait for room in the mailbox."""
        self._admitting = False

    def count(self) -> int:
        return len(self._not_due) + len(self._overdue)

    def restore(self, message: ActorMessage) -> None:
        due = self._runtime.loop.time() + message.options.delay
        self._not_due[message] = self._timers.call_at(due, partial(self._on_due, message))

    def release(self, message: ActorMessage) -> bool:
        if message in self._not_due:
            self._timers.cancel(self._not_due.pop(message))
        elif message in self._overdue:
            del self._overdue[message]
        else:
            return False
        return True

    def release_all(self) -> Iterator[ActorMessage]:
        overdue, not_due = self._overdue, self._not_due
        self._overdue, self._not_due = {}, {}
        return chain(overdue, self._cancel_each(not_due))

    def _cancel_each(self, alarms: dict[ActorMessage, Alarm]) -> Iterator[ActorMessage]:
        for message in list(alarms):
            self._timers.cancel(alarms.pop(message))
            yield message

    def _on_due(self, message: ActorMessage) -> None:
        if self._not_due.pop(message, None) is None:
            return  # `release_all` has taken it, and has yet to cancel this alarm.
        try:
            may_go_ahead = message.options.timer is not None or not self._overdue
            if may_go_ahead and self._inbox.enqueue(message):
                return
        except MailboxFull as error:
            self._inbox.undeliverable(message, error.with_traceback(None))
            return
        self._overdue[message] = None
        if not self._admitting:
            self._admitting = True
            self._runtime.start_soon(self._admit_overdue)

    async def _admit_overdue(self) -> None:
        mailbox = self._inbox.mailbox
        while self._overdue:
            message = next(iter(self._overdue))
            try:
                await mailbox.put(message, message.options.priority)
            except MailboxClosed:
                break
            if self.release(message):
                self._inbox.room_was_taken()
            else:
                mailbox.remove(message)  # It was withdrawn during the wait.
        self._admitting = False
