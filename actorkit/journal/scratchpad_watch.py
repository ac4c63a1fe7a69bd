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
from typing import Any, TypeVar

from supervisors.utils import run_each_step_with

from ..codec import Arguments, difference
from ..core import ActorInstance
from ..values import ATOMS, Copies, CopyFunction, DeepCopier, Immutable, Log, Table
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
            copies: Copies = {}
            _COPIER.copy(self._actor.scratchpad, copies)
            return not ids.isdisjoint(copies)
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
                return _COPIER.copy(self._actor.scratchpad)
        return None


class _BoundedCopier(DeepCopier):
    """Copies only the size and the newest items of a large container, to limit the cost."""

    def function_for(self, cls: type) -> CopyFunction:
        if issubclass(cls, Log | Table):
            return self._copy_touched_entries
        copy_all = super().function_for(cls)
        if not issubclass(cls, dict | list | deque | set):
            return copy_all
        return lambda value, copies: (
            copy_all(value, copies)
            if len(value) <= _MAX_ITEMS
            else self._copy_newest(value, copies)
        )

    def _copy_touched_entries(
        self, value: Log[object] | Table[Any, object], copies: Copies
    ) -> object:
        touched = {key: value._touched[key] for key in _newest(value._touched)}
        copied = {key: self.copy_part(entry, copies) for key, entry in touched.items()}
        changed = {
            key: entry
            for key, entry in copied.items()
            if difference(value._base.get(key), touched[key]) is not None
        }
        state = copies[id(value)] = [id(value._base), len(value), changed]
        return state

    def _copy_newest(
        self,
        value: dict[object, object] | list[object] | deque[object] | set[object],
        copies: Copies,
    ) -> object:
        newest: object = None
        if isinstance(value, dict):
            newest = {key: self.copy_part(value[key], copies) for key in _newest(value)}
        elif not isinstance(value, set):
            newest = [self.copy_part(item, copies) for item in _newest(value)]
        state = copies[id(value)] = [len(value), newest]
        return state


_COPIER = _BoundedCopier(for_checkpoint=False)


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
