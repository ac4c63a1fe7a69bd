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

import copy
import types
from collections.abc import Callable, Coroutine, Generator, Iterable, Mapping
from contextvars import Context, ContextVar, copy_context
from itertools import filterfalse
from typing import Any

from .message import ActorMessage, Snapshot, current_turn
from .timers import Deadline

_INFRASTRUCTURE = ("actorkit.", "supervisors.", "current_async_library")
_SWITCH = object()
# A bound method would be one more object to allocate at each wake-up.
_send: Callable[[Any, Any], object] = types.CoroutineType.send
_throw: Callable[[Any, Any], object] = types.CoroutineType.throw

_Values = Mapping[ContextVar[Any], object]
_NO_VALUES: _Values = {}
_NOT_A_SNAPSHOT: Snapshot = []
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
        "_of_the_system",
        "_at_start",
        "_fixed",
        "_base",
        "_applied",
        "_expected",
        "_size",
    )

    current: Context
    """The context in which the turn loop runs. `begin_turns` and `switch` set it."""

    def __init__(self, path: str, of_the_system: Context) -> None:
        self._of_the_system = of_the_system
        self._path, self._at_start = path, program_values_in(copy_context())
        self._fixed = _NO_VALUES
        """What lifespans have set."""
        self._base: Context | None = None
        if (above := _of_this_actor.get()) is not None and path.startswith(f"{above._path}/"):
            self._fixed = above._set_by_lifespans(self._at_start)
        self._inherited: tuple[ContextVar[Any], ...] = ()
        self.clean_size = -1
        """The size of a context that needs no replacing, or -1 if its size cannot show that."""
        self._applied: Snapshot | None = _NOT_A_SNAPSHOT
        """The latest sender's values, which the current context has."""
        self._expected: Snapshot = ()
        """The values that the current context had when it was made."""
        self._size = -1
        """How many variables the current context had when it was made."""
        _of_this_actor.set(self)

    @types.coroutine
    def drive(
        self, coroutine: Coroutine[object, Any, None], deadline: Deadline
    ) -> Generator[object, object, None]:
        """Await this, in place of the turn loop, after `begin_turns`.

        It also arms the deadline whenever a turn suspends. A turn that never does needs no alarm.
        """
        resume = _send
        value: object = None
        while True:
            try:
                request = self.current.run(resume, coroutine, value)
                while request is _SWITCH:
                    request = self.current.run(_send, coroutine, None)
            except StopIteration:
                return
            finally:
                value = None  # Keeping an exception here would create a reference cycle.
            if deadline.at < deadline.alarm_at:
                deadline.arm()
            try:
                value = yield request
                resume = _send
            except BaseException as thrown:
                resume, value = _throw, thrown

    def begin_turns(self, has_run_lifespan: bool) -> None:
        """Keep the present context, from which the context of each turn is copied."""
        current_turn.set(None)
        self._base = base = copy_context()
        self.current = base.copy()
        values = self._at_start
        if has_run_lifespan:
            self._fixed = self._with_changes(values := program_values_in(base))
        if values or self._at_start:
            self._inherited = tuple([each for each in self._at_start if each not in self._fixed])
            self._expected, self._size = tuple(values.items()), len(base)
        else:
            self.clean_size = len(base)
        self._at_start = _NO_VALUES

    def must_switch(self, message: ActorMessage) -> bool:
        """False if the context has the values for this message, and no turn has changed them."""
        if len(self.current) != self._size:
            return True
        for variable, value in self._expected:
            if variable.get(UNSET) is not value:
                return True
        if (
            self._inherited
            and (snapshot := getattr(message, "variables", None)) is not self._applied
        ):
            source = self._values_of_sender(snapshot)
            for variable in self._inherited:
                if variable.get(UNSET) is not source.get(variable, UNSET):
                    return True
            self._applied = snapshot
        return False

    @types.coroutine
    def switch(self, message: ActorMessage) -> Generator[object, None, None]:
        """Change to a new context for the message, without suspending."""
        assert self._base is not None
        self.current = current = self._base.copy()
        if self._inherited:
            self._applied = getattr(message, "variables", None)
            source = self._values_of_sender(self._applied)
            values = {each: source.get(each, UNSET) for each in self._inherited}
            if any(value is UNSET for value in values.values()):
                # A variable cannot be removed from a context.
                values, self.current = {**current, **values}, (current := Context())
            current.run(_set_all, values)
        if self.clean_size < 0:
            self._expected = current.run(take_snapshot, [*self._inherited, *self._fixed])
            self._size = len(current)
        yield _SWITCH

    def _values_of_sender(self, snapshot: Snapshot | None) -> _Values:
        """A message with no sender gets the system's values."""
        return self._of_the_system if snapshot is None else dict(snapshot)

    def _set_by_lifespans(self, now: _Values) -> _Values:
        """`now` has the values in the actor's task, whose lifespan may still be starting."""
        return self._with_changes(now) if self._base is None else self._fixed

    def _with_changes(self, now: _Values) -> _Values:
        before = self._at_start
        changed = {key: value for key, value in now.items() if before.get(key, UNSET) is not value}
        return {**self._fixed, **changed}


_of_this_actor: ContextVar[TurnContexts | None] = ContextVar("actorkit.turn_contexts", default=None)


def freeze_lifespan_values(context: Context) -> None:
    """Call this with a new child's context, because the child's task may start much later.

    The child must not take a variable that its parent's lifespan sets after the spawn for one that
    was set before it. The child's turns would all see the value that the parent's spawner had.
    """
    if (above := context.get(_of_this_actor)) is not None and above._base is None:
        context.run(_of_this_actor.set, copy.copy(above))


def program_values_in(context: Context) -> _Values:
    values = {}
    for variable in filterfalse(_known_infrastructure.__contains__, context):
        if variable.name.startswith(_INFRASTRUCTURE):
            _known_infrastructure.add(variable)
        else:
            values[variable] = context[variable]
    return values


def take_snapshot(variables: Iterable[ContextVar[object]]) -> Snapshot:
    return [(variable, variable.get(UNSET)) for variable in variables]


def _set_all(values: _Values) -> None:
    for variable, value in values.items():
        if value is not UNSET:
            variable.set(value)
