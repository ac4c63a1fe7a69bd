"""The messages of a durable actor that are not due yet, including the ticks of its timers.

An actor may have 100,000 of them. As ordinary objects, they would make every full run of the
garbage collector, every stop and every passivation slow. So only the first few stay whole. Any
other message becomes *dormant* once it is stored, unless an asker waits for it. A dormant message
is one plain tuple, and is not among the inbox's `stored_messages`. It is *revived* when it is due,
or when someone needs it by its id or by the name of its timer.
"""

from __future__ import annotations

import heapq
import itertools
import math
from functools import partial
from typing import TYPE_CHECKING

from anyio.lowlevel import checkpoint

from ..base import DataError
from ..codec import decode_arguments, fast_dumps, loads
from ..core import ActorMessage, Alarm, Delays, Handler, Origin, Snapshot
from ..store import Sliced, run_in_slices
from .message_records import MessageRecord, options_of
from .stored_message import StoredMessage, stored_message_of

if TYPE_CHECKING:
    from .inbox import DurableInbox

_MOST_KEPT_WHOLE = 100
_FREED_AT_A_TIME = 2000
_LEAST_DELAY = 1e-9

# The key and the JSON of the record; the index of the handler; and the message's `serial`,
# `origin`, `variables` and `propagated`. The garbage collector stops visiting a tuple that holds
# only atoms and other such tuples, but it always visits a `NamedTuple`.
_Origin = tuple[str | None, str | None, str, str | None, int]
_Dormant = tuple[str, str, int, int, _Origin | None, Snapshot | None, object]


class StoredDelays(Delays):
    """Each message has a number. Messages that are due at the same time keep that order."""

    _inbox: DurableInbox

    def __init__(self, inbox: DurableInbox) -> None:
        super().__init__(inbox)
        self._schedule: list[tuple[float, int, float]] = []
        """A heap of due times on the loop's clock, each with a number and a time since the epoch.

        The entry of a released message stays until it comes to the top.
        """
        self._whole: dict[int, ActorMessage] = {}
        self._number_of: dict[ActorMessage, int] = {}
        self._dormant: dict[int, _Dormant] = {}
        self._dormant_ids: dict[str, int] = {}
        self.dormant_timers: dict[str, int] = {}
        self._handlers: list[Handler] = []
        self._numbers = itertools.count()
        self._alarm: Alarm | None = None
        self._due_at_close = math.inf
        self._clock_offset = inbox.runtime.loop.time() - inbox.runtime.now()

    def _count(self) -> int:
        return len(self._whole) + len(self._dormant)

    def has_dormant(self) -> bool:
        return bool(self._dormant)

    def next_due_time(self) -> float:
        """Return the earliest due time since the epoch. It stays valid after the inbox closes."""
        return self._schedule[0][2] if self._schedule else self._due_at_close

    def restore(self, message: ActorMessage) -> None:
        runtime, delay, number = self._inbox.runtime, message.options.delay, next(self._numbers)
        self._whole[number], self._number_of[message] = message, number
        if self._inbox.turn_loops:
            entry = runtime.loop.time() + delay, number, runtime.now() + delay
        else:
            # The actor is being loaded. Reading the clocks for each message would reorder them.
            due = stored_message_of(message).record.due or 0
            entry = due + self._clock_offset, number, due
        heapq.heappush(self._schedule, entry)
        if self._schedule[0][1] == number:
            self.set_alarm()

    def release(self, message: ActorMessage) -> bool:
        if (number := self._number_of.pop(message, None)) is None:
            return False
        del self._whole[number]
        if len(self._schedule) > 2 * self._count():
            self._schedule = [each for each in self._schedule if self._is_waiting(each[1])]
            heapq.heapify(self._schedule)
            self.set_alarm()
        elif self._schedule[0][1] == number:
            self.set_alarm()
        return True

    def release_all(self) -> list[ActorMessage]:
        """Return only the whole messages. Nobody waits for the others, and they stay stored."""
        messages, self._due_at_close = [*self._whole.values()], self.next_due_time()
        if self._dormant:
            work = _free(self._schedule, self._dormant, self._dormant_ids, self.dormant_timers)
            self._inbox.runtime.start_soon(partial(run_in_slices, work, checkpoint))
        self._schedule, self._whole, self._number_of = [], {}, {}
        self._dormant, self._dormant_ids, self.dormant_timers = {}, {}, {}
        self.set_alarm()
        return messages

    def set_alarm(self) -> None:
        """Wait for the earliest message. Nothing falls due while the actor is being loaded."""
        schedule = self._schedule
        while schedule and not self._is_waiting(schedule[0][1]):
            heapq.heappop(schedule)
        if self._alarm is not None:
            self._timers.cancel(self._alarm)
            self._alarm = None
        if schedule and self._inbox.turn_loops:
            self._alarm = self._timers.call_at(schedule[0][0], self._queue_earliest)

    def _is_waiting(self, number: int) -> bool:
        return number in self._whole or number in self._dormant

    def _queue_earliest(self) -> None:
        self._alarm, number = None, self._schedule[0][1]
        message = self._whole.get(number) or self._revive(number)
        self.release(message)
        self._inbox.enqueue_regardless(message, message.options.priority)

    # Dormant messages.

    def make_dormant(self, stored: StoredMessage, text: str | None = None) -> None:
        """Make the message dormant if it may be. `text` is its stored JSON, if that is at hand."""
        message, record = stored.message, stored.record
        if len(self._whole) <= _MOST_KEPT_WHOLE or message not in self._number_of:
            return
        if not stored.is_only_waiting():
            return
        number = self._number_of.pop(message)
        del self._whole[number]
        if message.handler not in self._handlers:
            self._handlers.append(message.handler)
        self._dormant[number] = (
            stored.key,
            text or fast_dumps(record.to_json()),
            self._handlers.index(message.handler),
            message.serial,
            None if message.origin is None else (*message.origin,),
            getattr(message, "variables", None),
            getattr(message, "propagated", None),
        )
        if record.id is not None:
            self._dormant_ids[record.id] = number
        if record.timer is not None:
            self.dormant_timers[record.timer] = number
            del self._inbox.timers.ticks[record.timer]
        self._inbox.close_stored_message(stored)
        stored.break_cycles()

    def forget_due_time(self) -> None:
        self._due_at_close = math.inf

    def revive_id(self, id: str) -> None:
        if id in self._dormant_ids:
            self._revive(self._dormant_ids[id])

    def revive_timer(self, name: str) -> None:
        if name in self.dormant_timers:
            self._revive(self.dormant_timers[name])

    def _revive(self, number: int) -> ActorMessage:
        inbox, message = self._inbox, ActorMessage()
        key, text, index, serial, origin, variables, propagated = self._dormant.pop(number)
        record, handler = MessageRecord.from_json(loads(text)), self._handlers[index]
        title, codec = f"{inbox.path}: the stored message {record.handler}", inbox.storage.codec
        try:
            arguments = decode_arguments(codec, title, handler.function, record.arguments)
        except DataError as error:  # A validator may now refuse what it accepted, such as a date.
            handler, arguments = handler.raising(error, is_declared=True), ((), {})
        message.handler, (message.args, message.kwargs) = handler, arguments
        message.serial, message.origin = serial, None if origin is None else Origin(*origin)
        # A delay marks the message as delayed, even if the wall clock has jumped.
        delay = max((record.due or 0) - record.time, _LEAST_DELAY)
        message.options = options_of(record, delay)
        message.consumer, message.propagated = None, propagated
        if variables is not None:
            message.variables = variables
        stored = inbox.open_stored_message(message, key, record)
        stored.first_write = stored.last_write
        self._whole[number], self._number_of[message] = message, number
        if record.id is not None:
            del self._dormant_ids[record.id]
        if record.timer is not None:
            del self.dormant_timers[record.timer]
            inbox.timers.ticks[record.timer] = message
        return message


def _free(
    schedule: list[tuple[float, int, float]], *tables: dict[int, _Dormant] | dict[str, int]
) -> Sliced[None]:
    """Even freeing 100,000 messages takes too long for one piece."""
    while schedule or any(tables):
        del schedule[-_FREED_AT_A_TIME:]
        for table in tables:
            for _ in range(min(len(table), _FREED_AT_A_TIME)):
                table.popitem()
        yield
