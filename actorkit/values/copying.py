"""Makes deep copies of containers and records. Any other object is shared, not copied.

`isolate` copies a value for another actor, so that the two actors share no mutable data.
`snapshot` copies a value for a checkpoint, so that later turns cannot change the checkpoint.

Each class has its own copy function, which is chosen or generated when the class is first seen.

A large value should be copied under `in_slices`, which costs too much for a small one. So callers
first try `snapshot_if_small` or `isolate_if_small`, which give up after a few hundred parts.
"""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Collection, Iterable, MutableSequence, Sized
from functools import lru_cache
from typing import Any, TypeVar

from .pauses import count_atoms, paced
from .record_copiers import generate_copy_function
from .records import is_record

K = TypeVar("K")
T = TypeVar("T")

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
SHARED_TYPES = set(ATOMS)
"""The classes that are known to need no copy, such as `Ref`. It grows as classes are seen."""

Copies = dict[int, Any]
"""The copy of each part of one value, by the id of the part. It keeps cycles and shared parts."""
CopyFunction = Callable[[Any, Copies], Any]

_MAX_CLASSES = 4096
_SHORT_TUPLE = 8
# A small value has at most this many mutable parts, and no container with more items than this.
_FEW_PARTS, _FEW_ITEMS = 256, 2000


class NotSmall(Exception):
    """The value has too many parts to be copied without letting other tasks run."""


class Versioned:
    """A container that copies itself, at the cost of only the entries that were touched."""

    __slots__ = ()

    @staticmethod
    def _copy_function(copier: DeepCopier) -> CopyFunction:
        raise NotImplementedError


class Immutable:
    """A record that can hold nothing mutable, so it is shared instead of copied."""

    __slots__ = ()


class DeepCopier:
    """The copy functions of all classes. A subclass may override `function_for`."""

    def __init__(self, for_checkpoint: bool, *, only_small: bool = False) -> None:
        self.for_checkpoint, self._only_small = for_checkpoint, only_small
        self._functions: dict[type, CopyFunction] = {}

    def copy(self, value: T, copies: Copies | None = None) -> T:
        """Copy a whole value, or raise `ValueError` if it is nested too deeply."""
        try:
            function = self._functions.get(type(value)) or self._add_function(type(value))
            return function(value, {} if copies is None else copies)  # type: ignore[no-any-return]
        except RecursionError:
            raise too_deep_to_copy(value) from None

    def copy_part(self, value: Any, copies: Copies) -> Any:
        return (self._functions.get(type(value)) or self._add_function(type(value)))(value, copies)

    def function_for(self, cls: type) -> CopyFunction:
        if issubclass(cls, Immutable):
            return _share
        if issubclass(cls, Versioned):
            return cls._copy_function(self)
        if issubclass(cls, list | deque):
            return self._copy_sequence
        if issubclass(cls, dict):
            return self._copy_dict
        if issubclass(cls, set | bytearray):
            return self._copy_shallow
        if cls is tuple or (issubclass(cls, tuple) and hasattr(cls, "_fields")):
            return self._copy_tuple
        return self.generate_record_function(cls) if is_record(cls) else _share

    def _add_function(self, cls: type) -> CopyFunction:
        if len(self._functions) >= _MAX_CLASSES:
            self._functions.clear()
            SHARED_TYPES.intersection_update(ATOMS)
        function = self._functions[cls] = self.function_for(cls)
        if function is _share:
            SHARED_TYPES.add(cls)
        return function

    def check_small(self, parts: int, copies: Copies) -> None:
        """Raise `NotSmall` if this copier must not copy so many more parts."""
        if self._only_small and parts + len(copies) > _FEW_PARTS:
            raise NotSmall

    def _paced(self, parts: Collection[T], copies: Copies) -> Iterable[T]:
        if len(parts) + len(copies) <= _FEW_PARTS:
            return parts
        if self._only_small:
            raise NotSmall
        return paced(parts)

    def _count_long(self, container: Sized) -> None:
        if self._only_small:
            raise NotSmall
        count_atoms(len(container))

    def _copy_shallow(self, value: Sized, copies: Copies) -> object:
        if (key := id(value)) not in copies:
            if len(value) > _FEW_ITEMS:
                self._count_long(value)
            copies[key] = copy.copy(value)
        return copies[key]

    def _copy_sequence(self, value: MutableSequence[T], copies: Copies) -> object:
        if (key := id(value)) in copies:
            return copies[key]
        if len(value) > _FEW_ITEMS:
            self._count_long(value)
        duplicate = copies[key] = value.copy() if type(value) is list else copy.copy(value)
        if not SHARED_TYPES.issuperset(map(type, value)):
            duplicate.clear()
            for item in self._paced(list(value), copies):
                duplicate.append(self.copy_part(item, copies))
        return duplicate

    def _copy_dict(self, value: dict[K, T], copies: Copies) -> object:
        if (key := id(value)) in copies:
            return copies[key]
        if len(value) > _FEW_ITEMS:
            self._count_long(value)
        duplicate = copies[key] = value.copy() if type(value) is dict else copy.copy(value)
        if not SHARED_TYPES.issuperset(map(type, value.values())):
            # `value` may change during a pause, and a subclass may reorder itself when written.
            items = duplicate.items() if type(value) is dict else list(value.items())
            for name, item in self._paced(items, copies):
                if type(item) in SHARED_TYPES:
                    continue
                if (copied := self.copy_part(item, copies)) is not item:
                    duplicate[name] = copied
        return duplicate

    def _copy_tuple(self, value: tuple[T, ...], copies: Copies) -> object:
        if (key := id(value)) in copies:
            return copies[key]
        if len(value) > _FEW_ITEMS:
            self._count_long(value)
        if len(value) > _SHORT_TUPLE and SHARED_TYPES.issuperset(map(type, value)):
            copies[key] = value
            return value
        items, has_changed = [], False
        for item in self._paced(value, copies) if len(value) > _SHORT_TUPLE else value:
            if (
                type(item) not in SHARED_TYPES
                and (copied := self.copy_part(item, copies)) is not item
            ):
                item, has_changed = copied, True
            items.append(item)
        if has_changed:
            value = tuple(items) if type(value) is tuple else tuple.__new__(type(value), items)
        copies[key] = value
        return value

    def generate_record_function(self, cls: type) -> Callable[..., Any]:
        names = {
            "SHARED_TYPES": SHARED_TYPES,
            "function_of": self._functions.get,
            "copy_part": self.copy_part,
        }
        return generate_copy_function(cls, names)


def _share(value: T, copies: Copies | None = None) -> T:
    return value


_ISOLATOR, _SNAPSHOTTER = DeepCopier(for_checkpoint=False), DeepCopier(for_checkpoint=True)
_SMALL_SNAPSHOTTER = DeepCopier(for_checkpoint=True, only_small=True)

isolate = _ISOLATOR.copy
isolate_if_small = DeepCopier(for_checkpoint=False, only_small=True).copy
snapshot = _SNAPSHOTTER.copy
snapshot_if_small = _SMALL_SNAPSHOTTER.copy


def is_copied(cls: type) -> bool:
    return (_ISOLATOR._functions.get(cls) or _ISOLATOR._add_function(cls)) is not _share


@lru_cache(maxsize=_MAX_CLASSES)
def small_snapshot_function(cls: type) -> Callable[[Any], Any]:
    """Return a faster `snapshot_if_small` for exactly `cls`. It may raise `RecursionError`."""
    if not is_copied(cls):
        return _share
    if is_record(cls) and not issubclass(
        cls, Versioned | list | deque | dict | set | bytearray | tuple
    ):
        return _SMALL_SNAPSHOTTER.generate_record_function(cls)
    return snapshot_if_small


def too_deep_to_copy(value: object) -> ValueError:
    return ValueError(f"this {type(value).__name__} is nested too deeply to copy")
