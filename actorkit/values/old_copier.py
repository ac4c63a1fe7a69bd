"""The copier that journal/scratchpad_watch.py subclasses, until it uses `DeepCopier`."""

# ruff: noqa
# mypy: ignore-errors
from __future__ import annotations

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, MutableSequence
from functools import lru_cache
from types import MemberDescriptorType
from typing import Any, Self, TypeVar

import attrs

K = TypeVar("K")
T = TypeVar("T")

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})

# The locks, events and streams of these libraries are attrs classes or dataclasses. They must not
# be copied, because a copy would not be connected to the original.
_LIBRARIES_OF_HANDLES = ("anyio", "asyncio", "trio")


from .copying import Immutable, Versioned


class Copier:
    """Copies one value. The copy keeps the cycles and the shared parts of the original."""

    __slots__ = ("copies", "for_checkpoint")

    def __init__(self, for_checkpoint: bool) -> None:
        self.copies: dict[int, Any] = {}
        self.for_checkpoint = for_checkpoint

    def __call__(self, value: T) -> T:
        cls: type = type(value)
        if cls in ATOMS or (copy_function := _copy_function_for(cls)) is None:
            return value
        duplicate: T | None = self.copies.get(id(value))
        return copy_function(self, value) if duplicate is None else duplicate

    def copy_root(self, value: T) -> T:
        try:
            return self(value)
        except RecursionError:
            raise ValueError(f"this {type(value).__name__} is nested too deeply to copy") from None


def isolate(value: T) -> T:
    return value if type(value) in ATOMS else Copier(False).copy_root(value)


def snapshot(value: T) -> T:
    return value if type(value) in ATOMS else Copier(True).copy_root(value)


def is_copied(cls: type) -> bool:
    return _copy_function_for(cls) is not None


@lru_cache(maxsize=4096)
def _copy_function_for(cls: type) -> Callable[[Copier, Any], Any] | None:
    if issubclass(cls, Immutable):
        return None
    if issubclass(cls, Versioned):
        return _copy_versioned
    if issubclass(cls, list | deque):
        return _copy_sequence
    if issubclass(cls, dict):
        return _copy_dict
    if issubclass(cls, set | bytearray):
        return _copy_shallow
    if cls is tuple or (issubclass(cls, tuple) and hasattr(cls, "_fields")):
        return _copy_tuple
    return _record_copier(cls) if is_record(cls) else None


def is_record(cls: type) -> bool:
    is_handle = (
        hasattr(cls, "__enter__")
        or hasattr(cls, "__aenter__")
        or issubclass(cls, BaseException)
        or cls.__module__.partition(".")[0] in _LIBRARIES_OF_HANDLES
    )
    return (attrs.has(cls) or dataclasses.is_dataclass(cls) or is_model(cls)) and not is_handle


def is_model(cls: type) -> bool:
    """Whether the class is a pydantic model. This does not import pydantic."""
    return hasattr(cls, "__pydantic_fields__") and hasattr(cls, "model_validate_json")


def _is_frozen(cls: Any) -> bool:
    if is_model(cls):
        return False  # Even a frozen model holds a mutable set of the fields that were given.
    if attrs.has(cls):
        return bool(cls.__setattr__ is _Frozen.__setattr__)
    return bool(cls.__dataclass_params__.frozen)


@attrs.frozen
class _Frozen:
    """attrs gives every frozen class this same `__setattr__`."""


def _copy_versioned(copier: Copier, value: Versioned) -> Versioned:
    duplicate = value._checkpoint() if copier.for_checkpoint else value._clone(copier)
    copier.copies[id(value)] = duplicate
    return duplicate


def _copy_shallow(copier: Copier, value: T) -> T:
    duplicate = copier.copies[id(value)] = copy.copy(value)
    return duplicate


def _copy_sequence(copier: Copier, value: MutableSequence[T]) -> MutableSequence[T]:
    duplicate = _copy_shallow(copier, value)
    if not ATOMS.issuperset(map(type, value)):
        duplicate.clear()
        duplicate.extend([copier(item) for item in value])
    return duplicate


def _copy_dict(copier: Copier, value: dict[K, T]) -> dict[K, T]:
    duplicate = _copy_shallow(copier, value)
    for key, item in value.items():
        if type(item) not in ATOMS and (copied := copier(item)) is not item:
            duplicate[key] = copied
    return duplicate


def _copy_tuple(copier: Copier, value: tuple[T, ...]) -> tuple[T, ...]:
    if ATOMS.issuperset(map(type, value)):
        return value
    items = [copier(item) for item in value]
    if all(new is old for new, old in zip(items, value, strict=True)):
        return value
    return tuple.__new__(type(value), items)


@lru_cache(maxsize=4096)
def slots_of(cls: type) -> list[str]:
    return [
        name
        for base in cls.__mro__
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType)
    ]


def _record_copier(cls: type) -> Callable[[Copier, object], object]:
    slots, frozen = slots_of(cls), _is_frozen(cls)

    def copy_record(copier: Copier, value: object) -> object:
        # Skip `__init__` and `__setattr__`, because converters and validators have already run.
        duplicate: object = object.__new__(cls)
        copier.copies[id(value)] = duplicate
        fields = {}
        for name in slots:
            try:  # `getattr` would compute a `cached_property` of an attrs class.
                fields[name] = object.__getattribute__(value, name)
            except AttributeError:
                pass
        fields.update(getattr(value, "__dict__", ()))
        changed = not frozen
        for name, field in fields.items():
            copied = copier(field)
            changed = changed or copied is not field
            object.__setattr__(duplicate, name, copied)
        if not changed:
            duplicate = copier.copies[id(value)] = value
        return duplicate

    return copy_record


def field_names(cls: type) -> list[str]:
    """Return the fields of an attrs class, dataclass or pydantic model. Other classes have none."""
    if is_model(cls):
        return list(cls.__pydantic_fields__)  # type: ignore[attr-defined]
    if attrs.has(cls):
        return list(attrs.fields_dict(cls))
    return (
        [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    )
