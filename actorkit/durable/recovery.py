"""Puts a durable actor's stored messages back into its inbox, before that inbox opens."""

from __future__ import annotations

import heapq
from collections import deque
from collections.abc import Iterator

from ..base import Sliced, SliceMeter
from ..core import Watches
from ..store import Record, RecordQueue, kinds, take_each
from .forwarding import StoredForwarding
from .inbox import DurableInbox
from .message_records import MessageRecord, message_from, options_of
from .stored_message import StoredMessage, stored_message_of


class MessageRecovery:
    """Run `queue_messages`, open the inbox, and then run `resume_tasks`.

    If the inbox is closed during a pause of `queue_messages`, the caller must not go on.
    """

    def __init__(self, inbox: DurableInbox) -> None:
        self._inbox, self._meter = inbox, SliceMeter()
        self._began = inbox.runtime.now()
        self._steps: dict[str, RecordQueue] = {}
        """The records of the journal of each turn."""
        self._undelayed: deque[StoredMessage] = deque()
        self._overdue: list[tuple[float, str, StoredMessage]] = []
        """A heap of the messages whose delay has ended, each after its due time and its key."""
        self._with_tasks: deque[StoredMessage] = deque()

    def queue_messages(self, messages: RecordQueue, steps: RecordQueue) -> Sliced[None]:
        for step in steps:
            self._steps.setdefault(step.key.partition("/")[0], RecordQueue()).add(step)
            if self._meter.is_full_after():
                yield
        for record in messages:
            yield from self._read_message(record)
        for stored in heapq.merge(take_each(self._undelayed), self._by_due_time(), key=_arrival):
            self._queue(stored)
            if self._meter.is_full_after():
                yield
        # A message with a condition may be held, and then a later message is the first to run.
        for message in self._inbox.mailbox.queued():
            stored = stored_message_of(message)
            stored.is_suspect = not self._inbox.storage.is_from_this_system(stored.key)
            if message.handler.when is None:
                break
            if self._meter.is_full_after():
                yield

    def resume_tasks(self) -> Sliced[None]:
        """Start the tasks that forward messages, and the tasks that watch other actors."""
        for stored in take_each(self._with_tasks):
            if stored.record.forward is not None:
                StoredForwarding(stored).start()
            elif stored.record.until_exit is not None and not self._inbox.closed:
                self._inbox.extension(Watches).resume(stored.record.until_exit)
            if self._meter.is_full_after():
                yield

    def _read_message(self, record: Record) -> Sliced[None]:
        inbox, fields = self._inbox, MessageRecord.from_json(kinds.parse(record))
        stored = StoredMessage(inbox, message_from(inbox, fields), record.key, fields)
        stored.mark_as_stored()
        inbox.register_stored_message(stored)
        stored.is_suspect = bool(fields.deaths) and not inbox.storage.is_from_this_system(
            stored.key
        )
        if stored.turn in self._steps:
            for step in self._steps.pop(stored.turn):
                stored.journal.restore(step.key.partition("/")[2], kinds.parse(step))
                if self._meter.is_full_after(len(step.data)):
                    yield
        if fields.due is None:
            self._undelayed.append(stored)
        elif fields.due > self._began and not stored.has_begun():
            if not stored.message.options.delay:
                # It fell due during the load, and must not overtake a message that was read before.
                stored.message.options = options_of(fields, fields.due - self._began)
            self._queue(stored)
            inbox.delays.make_dormant(stored, record.data)
        else:
            heapq.heappush(self._overdue, (fields.due, stored.key, stored))
        if self._meter.is_full_after(len(record.data)):
            yield

    def _by_due_time(self) -> Iterator[StoredMessage]:
        while self._overdue:
            yield heapq.heappop(self._overdue)[-1]

    def _queue(self, stored: StoredMessage) -> None:
        record = stored.record
        if record.forward is not None or record.until_exit is not None:
            self._with_tasks.append(stored)
        if record.forward is not None:
            return
        if record.timer is None:
            self._inbox.queue_again(stored.message, first=stored.has_begun())
        else:
            self._inbox.timers.add(stored.message, first=stored.has_begun())


def _arrival(stored: StoredMessage) -> float:
    return stored.record.due or stored.record.time
