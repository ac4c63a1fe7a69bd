"""Context variables in turns: no turn sees the values of another request.

An actor is one task, so its turns would share one `contextvars.Context`: a copy of its spawner's,
with whatever earlier turns have set. Instead, the turn loop is driven by hand in a context that is
replaced whenever it may hold a program's variable. A turn then sees:

1. what the actor's lifespan, or an ancestor's lifespan, has set;
2. for any other variable that had a value at the spawn, the value of the message's sender;
3. the defaults of all other variables.

The names of our own variables begin with the name of the package, and they pass through unchanged.
"""

from __future__ import annotations

import types
from collections.abc import Callable, Coroutine, Generator, Iterable, Mapping
from contextvars import Context, ContextVar, copy_context
from typing import Any

from .message import ActorMessage, Snapshot, current_turn
from .timers import Deadline

_INFRASTRUCTURE = ("actorkit.", "supervisors.", "current_async_library")
_SWITCH = object()

_Values = Mapping[ContextVar[Any], object]
_NO_VALUES: _Values = {}
_known_infrastructure: set[ContextVar[Any]] = set()
"""The variables with one of those names that have been seen. Each is a global of its module."""
UNSET = object()
"""In a snapshot, the value of a variable that has none."""


class TurnContexts:
    """The contexts of one incarnation's turns. Make it in the actor's task, before the lifespan."""

    __slots__ = (
        "current",
        "clean_size",
        "_inherited",
        "_path",
        "_at_start",
        "_fixed",
        "_base",
        "_applied",
        "_expected",
        "_size",
    )

    current: Context
    """The context in which the turn loop runs. `drive` and `switch` set it."""

    def __init__(self, path: str) -> None:
        self._path, self._at_start = path, program_values_in(copy_context())
        self._fixed = _NO_VALUES
        """What lifespans have set."""
        self._base: Context | None = None
        if (above := _of_this_actor.get()) is not None and path.startswith(f"{above._path}/"):
            self._fixed = above._set_by_lifespans(self._at_start)
        self._inherited: tuple[ContextVar[Any], ...] = ()
        self.clean_size = -1
        """The size of a context that needs no replacing, or -1 if its size cannot show that."""
        self._applied: Snapshot | None = None
        """The sender's values from which the current context was made."""
        self._expected: Snapshot = ()
        """The values that the current context had when it was made."""
        self._size = -1
        """How many variables the current context had when it was made."""
        _of_this_actor.set(self)

    @types.coroutine
    def drive(
        self, coroutine: Coroutine[object, Any, None], deadline: Deadline
    ) -> Generator[object, object, None]:
        """Await this, in place of the turn loop, once the lifespan has been entered.

        It also arms the deadline whenever a turn suspends. A turn that never does needs no alarm.
        """
        self._make_base()
        resume: Callable[[Any], object] = coroutine.send
        value: object = None
        while True:
            try:
                request = self.current.run(resume, value)
                while request is _SWITCH:
                    request = self.current.run(coroutine.send, None)
            except StopIteration:
                return
            finally:
                value = None  # Keeping an exception here would create a reference cycle.
            if deadline.at < deadline.alarm_at:
                deadline.arm()
            try:
                value = yield request
                resume = coroutine.send
            except BaseException as thrown:
                resume, value = coroutine.throw, thrown

    def _make_base(self) -> None:
        """Make the context from which each turn's context is copied."""
        current_turn.set(None)
        own = copy_context()
        self._fixed = self._set_by_lifespans(program_values_in(own))
        if self._at_start:
            self._inherited = tuple(each for each in self._at_start if each not in self._fixed)
        if self._inherited:
            kept = {key: value for key, value in own.items() if key not in self._inherited}
            (own := Context()).run(_set_all, kept)
        elif not self._fixed:
            self.clean_size = len(own)
        self._base, self.current, self._at_start = own, own.copy(), _NO_VALUES

    def must_switch(self, message: ActorMessage) -> bool:
        """False if the last turn had the same values, and has changed none of them."""
        if len(self.current) != self._size:
            return True
        if self._inherited and getattr(message, "variables", None) is not self._applied:
            return True
        for variable, value in self._expected:  # noqa: SIM110 (`any` would slow down every tell)
            if variable.get(UNSET) is not value:
                return True
        return False

    @types.coroutine
    def switch(
        self, message: ActorMessage, of_the_system: Context
    ) -> Generator[object, None, None]:
        """Change context without suspending. A message with no sender gets the system's values."""
        assert self._base is not None
        self.current = current = self._base.copy()
        if self._inherited:
            self._applied = getattr(message, "variables", None)
            source = of_the_system if self._applied is None else dict(self._applied)
            values = {each: source.get(each, UNSET) for each in self._inherited}
            current.run(_set_all, {key: it for key, it in values.items() if it is not UNSET})
        if self.clean_size < 0:
            self._expected = current.run(take_snapshot, [*self._inherited, *self._fixed])
            self._size = len(current)
        yield _SWITCH

    def _set_by_lifespans(self, now: _Values) -> _Values:
        if self._base is not None or not now:
            return self._fixed
        before = self._at_start
        changed = {key: value for key, value in now.items() if before.get(key, UNSET) is not value}
        return {**self._fixed, **changed}


_of_this_actor: ContextVar[TurnContexts | None] = ContextVar("actorkit.turn_contexts", default=None)


def program_values_in(context: Context) -> _Values:
    if _known_infrastructure.issuperset(context):
        return _NO_VALUES
    _known_infrastructure.update(key for key in context if key.name.startswith(_INFRASTRUCTURE))
    return {key: it for key, it in context.items() if key not in _known_infrastructure}


def take_snapshot(variables: Iterable[ContextVar[object]]) -> Snapshot:
    return [(variable, variable.get(UNSET)) for variable in variables]


def _set_all(values: _Values) -> None:
    for variable, value in values.items():
        variable.set(value)
