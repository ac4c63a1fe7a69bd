"""Named timers. A timer is its next *tick*, a message that has the timer's name in its options.

When the turn of a repeating timer's tick ends, a new message becomes the next tick. So a timer
never has two ticks waiting, and the ticks that it misses are merged.

A watch is a timer too. Its message has the option `until_exit`, and is *parked*: it is neither
delayed nor queued until `release` is called.
"""

from __future__ import annotations

import copy
import math
import time
from collections.abc import Iterator
from typing import Literal, Protocol

import attrs

from mailboxes import MailboxFull

from ..base import Exit, Loop, stored_as
from ..values import isolate
from .handlers import handler
from .message import ActorMessage, current_turn

_MAX_TIMERS = 100_000

Replacement = Literal["remove", "detach", "keep"]
"""What setting a timer does to its previous tick.

A detached tick becomes an ordinary message. If the tick is kept, the new setting is ignored.
"""


class TimerInbox(Protocol):
    """What this module needs from an `Inbox`."""

    path: str
    closed: bool

    def queue_again(self, message: ActorMessage, *, first: bool) -> None: ...

    def remove_queued(self, message: ActorMessage) -> bool: ...

    def ending_turn_began(self) -> float: ...


class TimerRuntime(Protocol):
    loop: Loop
    sent: int


@handler
@stored_as("$cancel_timer")
async def cancel_timer(actor: object) -> None:
    """`ref.cancel_timer` sets the timer to this handler, which is never run.

    The cancellation therefore takes the same routes as a setting does, and cannot overtake one.
    """


def next_tick_time(due: float, every: float, began: float) -> float:
    """The first time on the timer's schedule after its last tick began, which was `due`."""
    return due + every * max(math.floor((began - due) / every) + 1, 1)


def describe_timer(name: str, handler_name: str, due: float, every: float | None) -> str:
    when = time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(due))
    period = "" if every is None else f" and every {every:g} s"
    return f'has the timer "{name}", which tells {handler_name} at {when} UTC{period}'


class NamedTimers:
    """The timers of an actor that is not durable."""

    def __init__(self, inbox: TimerInbox, runtime: TimerRuntime) -> None:
        self._inbox, self._runtime = inbox, runtime
        self.ticks: dict[str, ActorMessage] = {}

    async def set(self, message: ActorMessage) -> None:
        name = self._check_room(message)
        if (old := self.ticks.pop(name, None)) and self._replacement(old, message) == "remove":
            self._inbox.remove_queued(old)
        if message.handler.function is not cancel_timer:
            self._schedule(message, self._runtime.loop.time() + message.options.delay)

    def release(self, message: ActorMessage, exit: Exit) -> None:
        """Queue the parked message of a watch, with the exit as its argument."""
        message.args, message.options = (exit,), attrs.evolve(message.options, until_exit=None)
        self._inbox.queue_again(message, first=False)

    def add(self, message: ActorMessage, *, first: bool = False) -> None:
        """Make the message its timer's next tick. It needs no room in the mailbox."""
        assert message.options.timer is not None
        self.ticks[message.options.timer] = message
        if message.options.until_exit is None and not self._inbox.closed:
            self._inbox.queue_again(message, first=first)

    def describe(self) -> Iterator[str]:
        for name, message in self.ticks.items():
            options, handler_name = message.options, message.handler.name
            if options.until_exit is not None:
                yield f"watches {options.until_exit} for {handler_name}"
            elif not name.startswith("$"):
                yield describe_timer(name, handler_name, self._due_time(message), options.every)

    def close(self) -> None:
        self.ticks.clear()

    def _due_time(self, tick: ActorMessage) -> float:
        """Return when the tick is due, in seconds since the epoch."""
        loop, reply = self._runtime.loop, tick.reply
        assert isinstance(reply, _TickReply)
        return loop.now() + reply.due - loop.time()

    def _check_room(self, message: ActorMessage) -> str:
        """Return the name of the message's timer."""
        name, path = message.options.timer, self._inbox.path
        assert name is not None
        is_new = name not in self.ticks and message.handler.function is not cancel_timer
        if is_new and self._count() >= _MAX_TIMERS:
            raise MailboxFull(f"{path} already has {_MAX_TIMERS:,} timers and watches")
        return name

    def _count(self) -> int:
        return len(self.ticks)

    def _replacement(self, old: ActorMessage, new: ActorMessage) -> Replacement:
        watched = new.options.until_exit
        if watched is None or old.options.until_exit is not None:
            return "remove" if old.consumer is None else "detach"
        # The old message reports an exit. It is out of date only if a restart has stopped the
        # actor's child, and the lifespan is now watching the child's successor.
        is_in_lifespan = current_turn.get() is None
        is_stale = is_in_lifespan and watched.startswith(f"{self._inbox.path}/")
        return "remove" if is_stale and old.consumer is None else "detach"

    def _schedule(self, message: ActorMessage, due: float) -> None:
        message.reply = _TickReply(self, message, due)
        self.add(message)

    def _tick_ended(
        self, tick: ActorMessage, template: ActorMessage | None, due: float, *, has_run: bool
    ) -> None:
        name, every = tick.options.timer, tick.options.every
        if name is None or self.ticks.get(name) is not tick:
            return
        del self.ticks[name]
        if template is not None and every is not None:
            now = self._runtime.loop.time()
            due = next_tick_time(due, every, self._inbox.ending_turn_began() if has_run else now)
            self._begin_new_run(template, max(due - now, 0))
            self._schedule(template, due)

    def _begin_new_run(self, message: ActorMessage, delay: float) -> None:
        """Each later tick begins a run of its own. Otherwise one run would grow for ever."""
        message.serial = self._runtime.sent = self._runtime.sent + 1
        message.options = attrs.evolve(message.options, delay=delay, session=message.session)
        message.origin = message.propagated = None


class _TickReply:
    """The `ReplyTarget` of a tick, which sets the next tick however the turn ends."""

    told = True

    def __init__(self, timers: NamedTimers, tick: ActorMessage, due: float) -> None:
        self._timers, self._tick, self.due = timers, tick, due
        self._template: ActorMessage | None = None
        if tick.options.every is not None:  # The handler may change its arguments.
            self._template = copy.copy(tick)
            self._template.args, self._template.kwargs = isolate((tick.args, tick.kwargs))

    def succeed(self, value: object) -> None:
        self._timers._tick_ended(self._tick, self._template, self.due, has_run=True)

    def fail(self, error: BaseException) -> None:
        has_run = not isinstance(error, MailboxFull)  # A full mailbox may drop its oldest message.
        self._timers._tick_ended(self._tick, self._template, self.due, has_run=has_run)

    def abandoned(self) -> bool:
        return False
