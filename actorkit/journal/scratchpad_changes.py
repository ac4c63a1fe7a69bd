"""Noticing a tool that changes its actor's scratchpad.

A turn that runs again skips its finished tools, so such a change would be lost without a word.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Reversible
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Protocol, TypeVar, cast

from ..base import run_each_step_with
from ..codec import Arguments, difference
from ..values import ATOMS, Copier, Immutable, Log, Table
from .inspection import has_type

T = TypeVar("T")

_MOST_ITEMS = 50


class _HasScratchpad(Protocol):
    scratchpad: object


class ScratchpadWatch:
    def __init__(self, actor: _HasScratchpad) -> None:
        self._actor = actor
        self.has_changed = False

    def is_within_reach_of(self, function: object, arguments: Arguments) -> bool:
        """Watching costs copies of the scratchpad, so it is done only for tools that hold it."""
        held = [*_held_by(function), *arguments[0], *arguments[1].values()]
        ids = {id(it) for it in held if not issubclass(type(it), (*ATOMS, Immutable))}
        if not ids or id(self._actor) in ids:
            return bool(ids)
        with suppress(ValueError):  # It is nested too deeply, and the commit will say so.
            (copier := _CopyOfChanges(False)).whole(self._actor.scratchpad)
            return not ids.isdisjoint(copier.copies)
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
    """Of a large container it copies only the size and the newest items, to bound its cost."""

    __slots__ = ()

    def __call__(self, value: T) -> T:
        state: object
        if isinstance(value, Log | Table):
            draft = value._draft
            touched = {key: self(draft.touched[key]) for key in _newest(draft.touched)}
            changed = {
                key: entry
                for key, entry in touched.items()
                if difference(draft.base.get(key), draft.touched[key]) is not None
            }
            state = [id(draft.base), len(value), changed]
        elif isinstance(value, dict) and len(value) > _MOST_ITEMS:
            state = [len(value), {key: self(value[key]) for key in _newest(value)}]
        elif isinstance(value, list | deque) and len(value) > _MOST_ITEMS:
            state = [len(value), [self(item) for item in _newest(value)]]
        elif isinstance(value, set) and len(value) > _MOST_ITEMS:
            state = [len(value)]
        else:
            return super().__call__(value)
        self.copies[id(value)] = state
        return cast(T, state)


def _newest(items: Reversible[T]) -> Iterator[T]:
    return islice(reversed(items), _MOST_ITEMS)


def _held_by(holder: object, levels: int = 3) -> Iterator[object]:
    parts: list[object] = []
    if has_type(holder, partial):
        parts = [holder.func, *holder.args, *holder.keywords.values()]
    elif has_type(holder, MethodType):
        parts = [holder.__func__, holder.__self__]
    elif has_type(holder, FunctionType):
        for cell in holder.__closure__ or ():
            with suppress(ValueError):  # The variable has no value yet.
                parts.append(cell.cell_contents)
    elif not (has_type(holder, ModuleType) or has_type(holder, type)):
        with suppress(Exception):
            parts = list(islice(object.__getattribute__(holder, "__dict__").values(), _MOST_ITEMS))
    for part in parts:
        if not has_type(part, FunctionType):
            yield part
        if levels > 1:
            yield from _held_by(part, levels - 1)
