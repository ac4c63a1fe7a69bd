"""Noticing a tool that changes its actor's scratchpad.

A turn that runs again skips its finished tools, so such a change would be lost without a word.
"""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Protocol, TypeVar, cast

from ..copying import ATOMS, Copier, Immutable
from ..coroutines import run_each_step_with
from ..data.arguments import Arguments
from ..data.values import difference
from ..log import Log
from ..table import Table

T = TypeVar("T")


class _Actor(Protocol):
    scratchpad: object


class ScratchpadWatch:
    def __init__(self, actor: _Actor) -> None:
        self._actor = actor
        self.has_changed = False

    def is_within_reach_of(self, function: object, arguments: Arguments) -> bool:
        """Watching costs copies of the scratchpad, so it is done only for tools that hold it."""
        held = [*_held_by(function), *arguments[0], *arguments[1].values()]
        ids = {id(it) for it in held if not (type(it) in ATOMS or isinstance(it, Immutable))}
        if not ids or id(self._actor) in ids:
            return bool(ids)
        with suppress(ValueError):  # It is nested too deeply, and the commit will say so.
            (copier := _CopyOfChanges(False)).whole(self._actor.scratchpad)
            return not ids.isdisjoint(copier.twins)
        return False

    async def in_this_task(self, work: Callable[[], Awaitable[T]]) -> T:
        """Only what `work` does counts. Other tasks may change the scratchpad while it waits."""

        def run_step(resume: Callable[[object], object], value: object) -> object:
            with self.meanwhile():
                return resume(value)

        return await run_each_step_with(run_step, work())

    @contextmanager
    def meanwhile(self) -> Iterator[None]:
        before = self._state()
        try:
            yield
        finally:
            with suppress(RecursionError):
                self.has_changed = self.has_changed or difference(before, self._state()) is not None

    def _state(self) -> object:
        with suppress(ValueError):
            return None if self.has_changed else _CopyOfChanges(False).whole(self._actor.scratchpad)
        return None


class _CopyOfChanges(Copier):
    """It copies only the changed entries of a `Log` or `Table`, and leaves the original alone."""

    __slots__ = ()

    def __call__(self, value: T) -> T:
        if not isinstance(value, Log | Table):
            return super().__call__(value)
        draft = value._draft
        touched = {key: self(entry) for key, entry in draft.touched.items()}
        changed = {
            key: entry
            for key, entry in touched.items()
            if difference(draft.base.get(key), draft.touched[key]) is not None
        }
        self.twins[id(value)] = state = [id(draft.base), changed]
        return cast(T, state)


def _held_by(function: object, levels: int = 3) -> Iterator[object]:
    parts: list[object] = []
    if isinstance(function, partial):
        parts = [function.func, *function.args, *function.keywords.values()]
    elif inspect.ismethod(function):
        parts = [function.__func__, function.__self__]
    elif inspect.isfunction(function):
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # The variable has no value yet.
                parts.append(cell.cell_contents)
    elif not (inspect.ismodule(function) or inspect.isclass(function)):
        with suppress(AttributeError):
            parts = list(object.__getattribute__(function, "__dict__").values())
    for part in parts:
        if not inspect.isfunction(part):
            yield part
        if levels > 1:
            yield from _held_by(part, levels - 1)
