"""`Probe`: lets a test wait for a system's events and messages, instead of sleeping."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any, Generic, TypeVar, get_args

import anyio
import attrs
from anyio.lowlevel import checkpoint

from supervisors.utils import Watchable, check_choice

from ..actors import System
from ..core import ActorMessage, Event, EventKind, Ref
from ..values import isolate

T = TypeVar("T")

_KEPT = 100_000


@attrs.frozen
class Handled:
    """A message whose turn has ended, as a `Probe` records it.

    Attributes:
        path: The path of the ref to which the message was sent.
        handler: The name of the handler.
        args: A copy of the positional arguments.
        kwargs: A copy of the keyword arguments.
        outcome: How the turn ended: "returned", "raised", "crashed", "interrupted" or "stopped".
    """

    path: str
    handler: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outcome: str


class _ObservedItems(Watchable, Generic[T]):
    def __init__(self) -> None:
        super().__init__()
        self.all: deque[T] = deque(maxlen=_KEPT)
        self._unclaimed: deque[T] = deque(maxlen=_KEPT)

    def add(self, item: T) -> None:
        self.all.append(item)
        self._unclaimed.append(item)
        self.notify()

    async def claim(self, matches: Callable[[T], bool], timeout: float, wanted: str) -> T:
        await checkpoint()
        with anyio.move_on_after(timeout):
            while True:
                for index, item in enumerate(self._unclaimed):
                    if matches(item):
                        del self._unclaimed[index]
                        return item
                await self.changed()
        last = "".join(f"\n  {item}" for item in list(self.all)[-5:]) or " none"
        raise AssertionError(f"no {wanted} came within {timeout:g} s. The last were:{last}")


class Probe:
    """Records a system's events and handled messages, from the moment when the probe is created.

    The last 100,000 of each are kept in `events` and `messages`. The methods `event` and `message`
    return the oldest match that they have not returned before. If there is none yet, they wait.

    Args:
        system: The open system to observe.
    """

    def __init__(self, system: System) -> None:
        self._events, self._messages = _ObservedItems[Event](), _ObservedItems[Handled]()
        system._runtime.events.listeners.append(self._events.add)
        system._runtime.after_turn.append(self._record)

    @property
    def events(self) -> list[Event]:
        """The recorded events, oldest first, including those that `event` has returned."""
        return list(self._events.all)

    @property
    def messages(self) -> list[Handled]:
        """The handled messages, oldest first, including those that `message` has returned."""
        return list(self._messages.all)

    async def event(self, kind: EventKind, *, timeout: float = 5, **fields: object) -> Event:
        """Return the next event of this kind.

        If the call is cancelled, it uses up no event.

        Args:
            kind: The kind of the event, such as "restart".
            timeout: The maximum number of seconds to wait.
            **fields: Values that the event's fields must have, such as `path="mailer"`.

        Returns:
            The oldest matching event that this method has not returned before.

        Raises:
            AssertionError: No such event came within `timeout`.
            ValueError: `kind` is not a kind of event.
            TypeError: `fields` names something that an `Event` does not have.
        """
        check_choice("an event's kind", kind, get_args(EventKind))
        if unknown := fields.keys() - attrs.fields_dict(Event).keys():
            raise TypeError(f"an Event has no field {', '.join(unknown)}")
        wanted = {"kind": kind, **fields}
        return await self._events.claim(
            lambda event: all(getattr(event, key) == value for key, value in wanted.items()),
            timeout,
            f"event with {wanted}",
        )

    async def message(
        self, ref: Ref[Any], method: Callable[..., object], *, timeout: float = 5
    ) -> Handled:
        """Return the next message to a handler, after its turn has ended.

        If the call is cancelled, it uses up no message.

        Args:
            ref: The actor to which the message is sent.
            method: The handler, such as `Mailer.send`.
            timeout: The maximum number of seconds to wait.

        Returns:
            The oldest matching message that this method has not returned before. It has `path`,
            `handler`, `args`, `kwargs` and `outcome`. A turn that failed matches too.

        Raises:
            AssertionError: No such message was handled within `timeout`.
        """
        wanted = (ref.path, method.__name__)
        return await self._messages.claim(
            lambda each: (each.path, each.handler) == wanted,
            timeout,
            "message to {}.{}".format(*wanted),
        )

    def _record(self, path: str, message: ActorMessage, outcome: str) -> None:
        args, kwargs = isolate((message.args, message.kwargs))
        self._messages.add(Handled(path, message.handler.name, args, kwargs, outcome))
