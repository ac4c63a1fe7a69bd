"""The messages of a durable actor that are not due yet, including the ticks of its timers.

Only the first few messages stay *whole*, as ordinary objects. Any other message becomes *dormant*
once it is stored, unless an asker waits for it. A dormant message is not among the inbox's
`stored_messages`. It is *revived* when it is due, or when someone needs it by its id or by the name
of its timer.
"""

from __future__ import annotations

import itertools
import math
from bisect import bisect_left, insort
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ..codec import fast_dumps
from ..core import ActorMessage, Alarm, Delays
from .dormant import DormantMessages
from .stored_message import StoredMessage, stored_message_of

if TYPE_CHECKING:
    from .inbox import DurableInbox

_MOST_KEPT_WHOLE = 100

# A message's place in the schedule: its due time on the loop's clock, a serial number that keeps
# equal times in order, and its due time since the epoch. It is a plain tuple for the same reason
# as a dormant message is.
_Place = tuple[float, int, float]


class StoredDelays(Delays):
    """One alarm, which is set for the earliest message, serves all the messages."""

    def __init__(self, inbox: DurableInbox) -> None:
        super().__init__(inbox.path)
        self._inbox, self._runtime = inbox, inbox.runtime
        self._schedule: list[_Place] = []
        """Sorted, earliest first. Unlike a heap, it needs no clean-up after removals."""
        self._whole: dict[_Place, ActorMessage] = {}
        self._place_of: dict[ActorMessage, _Place] = {}
        self.dormant = DormantMessages[_Place](inbox)
        self._serials = itertools.count()
        self._alarm: Alarm | None = None
        self._due_at_close = math.inf
        self._clock_offset = inbox.runtime.loop.time() - inbox.runtime.now()

    def count(self) -> int:
        return len(self._schedule)

    def count_whole(self) -> int:
        return len(self._whole)

    def next_due_time(self) -> float:
        """Return the earliest due time since the epoch. It stays valid after the inbox closes."""
        return self._schedule[0][2] if self._schedule else self._due_at_close

    def forget_due_time(self) -> None:
        self._due_at_close = math.inf

    def restore(self, message: ActorMessage) -> None:
        runtime, delay, serial = self._runtime, message.options.delay, next(self._serials)
        if self._inbox.turn_loops:
            place = runtime.loop.time() + delay, serial, runtime.now() + delay
        else:
            # The actor is being loaded. Reading the clocks for each message would reorder them.
            due = stored_message_of(message).record.due or 0
            place = due + self._clock_offset, serial, due
        self._whole[place], self._place_of[message] = message, place
        insort(self._schedule, place)
        if self._schedule[0] is place:
            self.set_alarm()

    def release(self, message: ActorMessage) -> bool:
        if (place := self._place_of.pop(message, None)) is None:
            return False
        index = bisect_left(self._schedule, place)
        del self._whole[place], self._schedule[index]
        if index == 0:
            self.set_alarm()
        return True

    def release_all(self) -> Iterator[ActorMessage]:
        """Return only the whole messages. Nobody waits for the others, and they stay stored."""
        whole, dormant, self._due_at_close = self._whole, self.dormant, self.next_due_time()
        self._schedule, self._whole, self._place_of = [], {}, {}
        self.dormant = DormantMessages(self._inbox)
        self.set_alarm()
        self._runtime.finish_in_background(dormant.clear())
        return iter(whole.values())

    def set_alarm(self) -> None:
        """Wait for the earliest message. Nothing falls due while the actor is being loaded."""
        if self._alarm is not None:
            self._runtime.timers.cancel(self._alarm)
            self._alarm = None
        if self._schedule and self._inbox.turn_loops:
            self._alarm = self._runtime.timers.call_at(self._schedule[0][0], self._queue_earliest)

    def _queue_earliest(self) -> None:
        self._alarm, place = None, self._schedule[0]
        message = self._whole.get(place) or self._revive(place)
        self.release(message)
        self._inbox.enqueue_regardless(message, message.options.priority)

    # Dormant messages.

    def make_dormant(self, stored: StoredMessage, text: str | None = None) -> None:
        """Make the message dormant if it may be. `text` is its stored JSON, if that is at hand."""
        message, record = stored.message, stored.record
        if len(self._whole) <= _MOST_KEPT_WHOLE or message not in self._place_of:
            return
        if not stored.is_only_waiting():
            return
        place = self._place_of.pop(message)
        del self._whole[place]
        self.dormant.add(place, message, stored.key, record, text or fast_dumps(record.to_json()))
        if record.timer is not None:
            del self._inbox.timers.ticks[record.timer]
        self._inbox.close_stored_message(stored)
        stored.break_cycles()

    def revive_id(self, id: str) -> None:
        if (place := self.dormant.place_of_id.get(id)) is not None:
            self._revive(place)

    def revive_timer(self, name: str) -> None:
        if (place := self.dormant.place_of_timer.get(name)) is not None:
            self._revive(place)

    def _revive(self, place: _Place) -> ActorMessage:
        message, key, record, has_invalid_arguments = self.dormant.revive(place)
        stored = StoredMessage(self._inbox, message, key, record)
        stored.has_invalid_arguments = has_invalid_arguments
        stored.mark_as_stored()
        self._inbox.register_stored_message(stored)
        self._whole[place], self._place_of[message] = message, place
        if record.timer is not None:
            self._inbox.timers.ticks[record.timer] = message
        return message
