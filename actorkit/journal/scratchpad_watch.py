"""Detects a tool that changes its actor's scratchpad.

A turn that runs again skips its finished tool calls, so such a change would be silently lost.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Reversible
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import TypeVar, cast

from supervisors.utils import run_each_step_with

from ..codec import Arguments, difference
from ..core import ActorInstance
from ..values import ATOMS, Copier, Immutable, Log, Table
from .inspection import has_type

T = TypeVar("T")

_MAX_ITEMS = 50


class ScratchpadWatch:
    def __init__(self, actor: ActorInstance) -> None:
        self._actor = actor
        self.has_changed = False

    def is_reachable_from(self, function: Callable[..., object], arguments: Arguments) -> bool:
        """Watching copies the scratchpad, so only a tool that holds a part of it is watched."""
        held = [*_held_by(function), *arguments[0], *arguments[1].values()]
        ids = {id(it) for it in held if not issubclass(type(it), (*ATOMS, Immutable))}
        if not ids or id(self._actor) in ids:
            return bool(ids)
        with suppress(ValueError):  # If the scratchpad is nested too deeply, the commit reports it.
            (copier := _BoundedCopier(False)).copy_root(self._actor.scratchpad)
            return not ids.isdisjoint(copier.copies)
        return False

    async def watch_coroutine(self, work: Callable[[], Awaitable[T]]) -> T:
        """Await `work`, and ignore the changes that other tasks make while `work` is suspended."""

        def run_step(resume: Callable[[object], object], value: object) -> object:
            with self.watch_block():
                return resume(value)

        return await run_each_step_with(run_step, work())

    @contextmanager
    def watch_block(self) -> Iterator[None]:
        before = self._snapshot()
        try:
            yield
        finally:
            with suppress(RecursionError):
                self.has_changed = (
                    self.has_changed or difference(before, self._snapshot()) is not None
                )

    def _snapshot(self) -> object:
        if not self.has_changed:
            with suppress(ValueError):
                return _BoundedCopier(False).copy_root(self._actor.scratchpad)
        return None


class _BoundedCopier(Copier):
    """Copies only the size and the newest items of a large container, to limit the cost."""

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
        elif isinstance(value, dict) and len(value) > _MAX_ITEMS:
            state = [len(value), {key: self(value[key]) for key in _newest(value)}]
        elif isinstance(value, list | deque) and len(value) > _MAX_ITEMS:
            state = [len(value), [self(item) for item in _newest(value)]]
        elif isinstance(value, set) and len(value) > _MAX_ITEMS:
            state = [len(value)]
        else:
            return super().__call__(value)
        self.copies[id(value)] = state
        return cast(T, state)


def _newest(items: Reversible[T]) -> Iterator[T]:
    return islice(reversed(items), _MAX_ITEMS)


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
            parts = list(islice(object.__getattribute__(holder, "__dict__").values(), _MAX_ITEMS))
    for part in parts:
        if not has_type(part, FunctionType):
            yield part
        if levels > 1:
            yield from _held_by(part, levels - 1)
