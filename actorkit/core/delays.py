"""Messages that are not due yet."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from mailboxes import MailboxClosed, MailboxFull

from .message import ActorMessage
from .timers import Alarm

if TYPE_CHECKING:
    from .inbox import Inbox

_MOST_DELAYED = 100_000
_CANCELS_PER_STEP = 1000


class Delays:
    def __init__(self, inbox: Inbox) -> None:
        self._inbox = inbox
        self._timers = inbox.runtime.timers
        self._not_due: dict[ActorMessage, Alarm] = {}
        self._overdue: dict[ActorMessage, None] = {}
        """The messages that are due, and wait for room in the mailbox."""
        self._admitting = False

    def _count(self) -> int:
        return len(self._not_due) + len(self._overdue)

    def hold(self, message: ActorMessage) -> None:
        if self._count() >= _MOST_DELAYED:
            raise MailboxFull(f"{self._inbox.path} already has {_MOST_DELAYED:,} delayed messages")
        self.restore(message)

    def restore(self, message: ActorMessage) -> None:
        due = self._inbox.runtime.loop.time() + message.options.delay
        self._not_due[message] = self._timers.call_at(due, partial(self._on_due, message))

    def release(self, message: ActorMessage) -> bool:
        if message in self._not_due:
            self._timers.cancel(self._not_due.pop(message))
        elif message in self._overdue:
            del self._overdue[message]
        else:
            return False
        return True

    def release_all(self) -> list[ActorMessage]:
        messages = [*self._overdue, *self._not_due]
        if self._not_due:
            self._inbox.runtime.start_soon(partial(self._cancel, list(self._not_due.values())))
        self._not_due, self._overdue = {}, {}
        return messages

    async def _cancel(self, alarms: list[Alarm]) -> None:
        for count, alarm in enumerate(alarms, 1):
            self._timers.cancel(alarm)
            if count % _CANCELS_PER_STEP == 0:
                await self._inbox.runtime.loop.checkpoint()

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
            self._inbox.runtime.start_soon(self._admit_overdue)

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
