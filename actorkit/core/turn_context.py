"""Context variables in turns: no turn sees the values of another request.

An actor is one task, so its turns would share one `contextvars.Context`: a copy of its spawner's,
with whatever earlier turns have set. Instead, the turn loop is driven by hand in a context that is
replaced whenever it may hold a program's variable. A turn then sees:

1. what the actor's lifespan, or an ancestor's lifespan, has set;
2. for any other variable that had a value at the spawn, the value of the message's sender;
3. the defaults of all other variables.

For example, a web request sets `user` and then spawns an actor, whose lifespan sets `database`.
Every turn sees that `database`, by rule 1. It sees the `user` of its own sender, by rule 2.

A task cannot replace its own context, so `TurnContexts.drive` resumes the turn loop's coroutine
with `Context.run`. Before each turn, the loop asks `must_switch`, and if so awaits `switch`.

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
"""What `switch` yields to `drive`, to be resumed at once in the new context."""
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
    """The contexts of one incarnation's turns.

    The actor's task makes this object before the lifespan, calls `begin_turns` once the lifespan
    has been entered, and then awaits `drive`.
    """

    __slots__ = (
        "current",
        "clean_size",
        "_from_sender",
        "_path",
        "_system_context",
        "_at_spawn",
        "_from_lifespans",
        "_template",
        "_last_sender",
        "_expected_values",
        "_expected_size",
    )

    current: Context
    """The context in which the turn loop runs. `begin_turns` and `switch` set it."""

    def __init__(self, path: str, system_context: Context) -> None:
        self._path, self._system_context = path, system_context
        self._at_spawn = program_values_in(copy_context())
        """The values from before the lifespan. They show what the lifespan has changed."""
        self._template: Context | None = None
        """Each new context is a copy of this one. It is None until the lifespan is entered."""

        # Where a turn's values come from.
        self._from_lifespans = _NO_VALUES
        """The values of rule 1."""
        self._from_sender: tuple[ContextVar[Any], ...] = ()
        """The variables of rule 2."""
        ancestor = _actor_contexts.get()
        if ancestor is not None and path.startswith(f"{ancestor._path}/"):
            self._from_lifespans = ancestor._values_for_children(self._at_spawn)
        _actor_contexts.set(self)

        # What shows that the next turn can keep the current context.
        self.clean_size = -1
        """If the actor began with no program's variable, a context of this size still has none."""
        self._expected_size = -1
        """How many variables the current context had when it was made."""
        self._expected_values: Snapshot = ()
        """The values that the current context had when it was made."""
        self._last_sender: Snapshot | None = _NOT_A_SNAPSHOT
        """The latest sender's values, which the current context has."""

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
        self._template = template = copy_context()
        self.current = template.copy()
        values = self._at_spawn
        if has_run_lifespan:
            values = program_values_in(template)
            self._from_lifespans = self._add_own_lifespan(values)
        if values or self._at_spawn:
            self._from_sender = tuple(
                filterfalse(self._from_lifespans.__contains__, self._at_spawn)
            )
            self._expected_values, self._expected_size = tuple(values.items()), len(template)
        else:
            self.clean_size = len(template)
        self._at_spawn = _NO_VALUES

    def must_switch(self, message: ActorMessage) -> bool:
        """False if the context has the values for this message, and no turn has changed them."""
        if len(self.current) != self._expected_size:  # A turn has set a new variable.
            return True
        for variable, value in self._expected_values:
            if variable.get(UNSET) is not value:  # A turn has changed a variable.
                return True
        sender = getattr(message, "variables", None)
        if self._from_sender and sender is not self._last_sender:
            values = self._values_of_sender(sender)
            for variable in self._from_sender:
                if variable.get(UNSET) is not values.get(variable, UNSET):
                    return True
            self._last_sender = sender
        return False

    @types.coroutine
    def switch(self, message: ActorMessage) -> Generator[object, None, None]:
        """Change to a new context for the message, without suspending."""
        assert self._template is not None
        self.current = self._template.copy()
        if self._from_sender:
            self._last_sender = getattr(message, "variables", None)
            source = self._values_of_sender(self._last_sender)
            values = {each: source.get(each, UNSET) for each in self._from_sender}
            self.current = _with_values(self.current, values)
        if self.clean_size < 0:
            variables = [*self._from_sender, *self._from_lifespans]
            self._expected_values = self.current.run(take_snapshot, variables)
            self._expected_size = len(self.current)
        yield _SWITCH

    def _values_of_sender(self, snapshot: Snapshot | None) -> _Values:
        """A message with no sender gets the system's values."""
        return self._system_context if snapshot is None else dict(snapshot)

    def _values_for_children(self, now: _Values) -> _Values:
        """Return what lifespans have set so far. `now` has the values at the child's spawn."""
        return self._add_own_lifespan(now) if self._template is None else self._from_lifespans

    def _add_own_lifespan(self, now: _Values) -> _Values:
        """Return the values of rule 1, with those that differ between the spawn and `now`."""
        before = self._at_spawn
        changed = {key: value for key, value in now.items() if before.get(key, UNSET) is not value}
        return {**self._from_lifespans, **changed}


_actor_contexts: ContextVar[TurnContexts | None] = ContextVar(
    "actorkit.turn_contexts", default=None
)


def freeze_lifespan_values(context: Context) -> None:
    """Call this with a new child's context, because the child's task may start much later.

    The child must not take a variable that its parent's lifespan sets after the spawn for one that
    was set before it. The child's turns would all see the value that the parent's spawner had.
    """
    if (ancestor := context.get(_actor_contexts)) is not None and ancestor._template is None:
        context.run(_actor_contexts.set, copy.copy(ancestor))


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


def _with_values(context: Context, values: _Values) -> Context:
    if any(value is UNSET for value in values.values()):
        # A variable cannot be removed from a context, so fill an empty context instead.
        context, values = Context(), {**context, **values}
    context.run(_set_all, values)
    return context


def _set_all(values: _Values) -> None:
    for variable, value in values.items():
        if value is not UNSET:
            variable.set(value)
