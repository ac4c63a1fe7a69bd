"""Makes deep copies of containers and records. Any other object is shared, not copied.

`isolate` copies a value for another actor, so that the two actors share no mutable data.
`snapshot` copies a value for a checkpoint, so that later turns cannot change the checkpoint.

Each class has its own copy function, which is chosen or generated when the class is first seen.
"""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, MutableSequence
from keyword import iskeyword
from types import MemberDescriptorType
from typing import Any, Self, TypeVar

from .records import is_frozen, is_record, slots_of

K = TypeVar("K")
T = TypeVar("T")

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})

Copies = dict[int, Any]
"""The copy of each part of one value, by the id of the part. It keeps cycles and shared parts."""
CopyFunction = Callable[[Any, Copies], Any]

_MAX_CLASSES = 4096


class Versioned:
    """A container that copies itself, at the cost of only the entries that were touched."""

    __slots__ = ()

    def _checkpoint(self, copies: Copies) -> Self:
        """Freeze the touched entries, and return a container that shares all the entries."""
        raise NotImplementedError

    def _clone(self, copies: Copies) -> Self:
        """Return a container with copies of the touched entries. Only frozen ones are shared."""
        raise NotImplementedError


class Immutable:
    """A record that can hold nothing mutable, so it is shared instead of copied."""

    __slots__ = ()


class DeepCopier:
    """The copy functions of all classes. A subclass may override `function_for`."""

    def __init__(self, for_checkpoint: bool) -> None:
        self._for_checkpoint = for_checkpoint
        self._functions: dict[type, CopyFunction] = {}

    def copy(self, value: T, copies: Copies | None = None) -> T:
        """Copy a whole value, or raise `ValueError` if it is nested too deeply."""
        try:
            function = self._functions.get(type(value)) or self._add_function(type(value))
            return function(value, {} if copies is None else copies)  # type: ignore[no-any-return]
        except RecursionError:
            raise ValueError(f"this {type(value).__name__} is nested too deeply to copy") from None

    def copy_part(self, value: Any, copies: Copies) -> Any:
        return (self._functions.get(type(value)) or self._add_function(type(value)))(value, copies)

    def function_for(self, cls: type) -> CopyFunction:
        if issubclass(cls, Immutable):
            return _share
        if issubclass(cls, Versioned):
            return cls._checkpoint if self._for_checkpoint else cls._clone
        if issubclass(cls, list | deque):
            return self._copy_sequence
        if issubclass(cls, dict):
            return self._copy_dict
        if issubclass(cls, set | bytearray):
            return _copy_shallow
        if cls is tuple or (issubclass(cls, tuple) and hasattr(cls, "_fields")):
            return self._copy_tuple
        return self._generate_record_function(cls) if is_record(cls) else _share

    def _add_function(self, cls: type) -> CopyFunction:
        if len(self._functions) >= _MAX_CLASSES:
            self._functions.clear()
        function = self._functions[cls] = self.function_for(cls)
        return function

    def _copy_sequence(self, value: MutableSequence[T], copies: Copies) -> MutableSequence[T]:
        if (key := id(value)) in copies:
            return copies[key]  # type: ignore[no-any-return]
        duplicate = copies[key] = value.copy() if type(value) is list else copy.copy(value)
        for item in value:
            if type(item) not in ATOMS:
                duplicate.clear()
                for item in value:
                    duplicate.append(item if type(item) in ATOMS else self.copy_part(item, copies))
                break
        return duplicate

    def _copy_dict(self, value: dict[K, T], copies: Copies) -> dict[K, T]:
        if (key := id(value)) in copies:
            return copies[key]  # type: ignore[no-any-return]
        duplicate = copies[key] = value.copy() if type(value) is dict else copy.copy(value)
        for name, item in value.items():
            if type(item) not in ATOMS and (copied := self.copy_part(item, copies)) is not item:
                duplicate[name] = copied
        return duplicate

    def _copy_tuple(self, value: tuple[T, ...], copies: Copies) -> tuple[T, ...]:
        if (key := id(value)) in copies:
            return copies[key]  # type: ignore[no-any-return]
        items, has_changed = [], False
        for item in value:
            if type(item) not in ATOMS and (copied := self.copy_part(item, copies)) is not item:
                item, has_changed = copied, True
            items.append(item)
        if has_changed:
            value = tuple(items) if type(value) is tuple else tuple.__new__(type(value), items)
        copies[key] = value
        return value

    def _generate_record_function(self, cls: type) -> CopyFunction:
        """Write a function with a few lines for each slot, which is much faster than a loop.

        It skips `__init__` and `__setattr__`, because converters and validators have already run.
        """
        source = _RECORD_START
        for name in dict.fromkeys(slots_of(cls)):
            get, put = (
                f"get_attribute(value, {name!r})",
                f"set_attribute(duplicate, {name!r}, field)",
            )
            if _is_ordinary_slot(cls, name):
                get = f"value.{name}"
                put = f"duplicate.{name} = field" if cls.__setattr__ is object.__setattr__ else put
            source += _RECORD_SLOT.format(get=get, put=put)
        if cls.__dictoffset__:
            source += _RECORD_DICT
        source += _FROZEN_RECORD_END if is_frozen(cls) else _RECORD_END
        names: dict[str, Any] = {
            "cls": cls,
            "ATOMS": ATOMS,
            "function_of": self._functions.get,
            "copy_part": self.copy_part,
            "new": object.__new__,
            "get_attribute": object.__getattribute__,
            "set_attribute": object.__setattr__,
        }
        exec(compile(source, f"<actorkit: copy {cls.__name__}>", "exec"), names)
        function: CopyFunction = names["copy_record"]
        return function


_RECORD_START = """
def copy_record(value, copies):
    if (key := id(value)) in copies:
        return copies[key]
    duplicate = copies[key] = new(cls)
    has_changed = False
"""
_RECORD_SLOT = """
    try:
        field = {get}
    except AttributeError:  # The slot has no value yet.
        pass
    else:
        if type(field) not in ATOMS:
            copied = function_of(type(field), copy_part)(field, copies)
            if copied is not field:
                field, has_changed = copied, True
        {put}
"""
_RECORD_DICT = """
    fields = duplicate.__dict__
    for name, field in value.__dict__.items():
        if type(field) not in ATOMS:
            copied = function_of(type(field), copy_part)(field, copies)
            if copied is not field:
                field, has_changed = copied, True
        fields[name] = field
"""
_RECORD_END = """
    return duplicate
"""
_FROZEN_RECORD_END = """
    if not has_changed:
        duplicate = copies[key] = value
    return duplicate
"""


def _is_ordinary_slot(cls: Any, name: str) -> bool:
    """Whether `value.name` only reads the slot. attrs computes a `cached_property` on a miss."""
    return (
        name.isidentifier()
        and not iskeyword(name)
        and isinstance(getattr(cls, name, None), MemberDescriptorType)
        and not hasattr(cls, "__getattr__")
        and cls.__getattribute__ is object.__getattribute__
    )


def _share(value: T, copies: Copies) -> T:
    return value


def _copy_shallow(value: T, copies: Copies) -> T:
    if (key := id(value)) not in copies:
        copies[key] = copy.copy(value)
    return copies[key]  # type: ignore[no-any-return]


_ISOLATOR = DeepCopier(for_checkpoint=False)

isolate = _ISOLATOR.copy
isolate_part = _ISOLATOR.copy_part
snapshot = DeepCopier(for_checkpoint=True).copy


def is_copied(cls: type) -> bool:
    return (_ISOLATOR._functions.get(cls) or _ISOLATOR._add_function(cls)) is not _share
