"""Copies that keep one actor's data from another's, and a checkpoint from later turns."""

from __future__ import annotations

import copy
import dataclasses
from collections import deque
from collections.abc import Callable
from functools import lru_cache
from types import MemberDescriptorType
from typing import Any, Self, TypeVar

import attrs

T = TypeVar("T")

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})

# Their locks, events and streams happen to be attrs classes or dataclasses; a copy would be deaf.
_LIBRARIES_OF_HANDLES = ("anyio", "asyncio", "trio")


class Versioned:
    """A container that copies itself."""

    __slots__ = ()

    def _checkpoint(self) -> Self:
        """A copy that shares the past with the original, and costs only what has changed."""
        raise NotImplementedError

    def _clone(self, copy: Callable[[Any], Any]) -> Self:
        """A copy that shares nothing."""
        raise NotImplementedError


class Immutable:
    """A record that can hold nothing mutable, so that copying need not look inside."""

    __slots__ = ()


class Copier:
    """Copies one value. What it shares within itself, cycles too, is shared in the copy."""

    __slots__ = ("copies", "for_checkpoint")

    def __init__(self, for_checkpoint: bool) -> None:
        self.copies: dict[int, Any] = {}
        self.for_checkpoint = for_checkpoint

    def __call__(self, value: T) -> T:
        kind: type = type(value)
        if kind in ATOMS or (method := _method_for(kind)) is None:
            return value
        duplicate: T | None = self.copies.get(id(value))
        return method(self, value) if duplicate is None else duplicate

    def whole(self, value: T) -> T:
        try:
            return self(value)
        except RecursionError:
            raise ValueError(f"this {type(value).__name__} is nested too deeply to copy") from None


def isolate(value: T) -> T:
    return value if type(value) in ATOMS else Copier(False).whole(value)


def snapshot(value: T) -> T:
    return value if type(value) in ATOMS else Copier(True).whole(value)


def is_copied(kind: type) -> bool:
    return _method_for(kind) is not None


@lru_cache(maxsize=4096)
def _method_for(kind: type) -> Callable[[Copier, Any], Any] | None:
    if issubclass(kind, Immutable):
        return None
    if issubclass(kind, Versioned):
        return _copy_versioned
    if issubclass(kind, list | deque):
        return _copy_sequence
    if issubclass(kind, dict):
        return _copy_dict
    if issubclass(kind, set | bytearray):
        return _copy_flat
    if kind is tuple or (issubclass(kind, tuple) and hasattr(kind, "_fields")):
        return _copy_tuple
    return _record_copier(kind) if is_record(kind) else None


def is_record(kind: type) -> bool:
    is_handle = (
        hasattr(kind, "__enter__")
        or hasattr(kind, "__aenter__")
        or issubclass(kind, BaseException)
        or kind.__module__.partition(".")[0] in _LIBRARIES_OF_HANDLES
    )
    return (attrs.has(kind) or dataclasses.is_dataclass(kind) or is_model(kind)) and not is_handle


def is_model(kind: type) -> bool:
    """A pydantic model, told without importing pydantic."""
    return hasattr(kind, "__pydantic_fields__") and hasattr(kind, "model_validate_json")


def _is_frozen(kind: Any) -> bool:
    if is_model(kind):
        return False  # Even a frozen one has a set of its own, of the fields that were given.
    if attrs.has(kind):
        return bool(kind.__setattr__ is _Frozen.__setattr__)
    return bool(kind.__dataclass_params__.frozen)


@attrs.frozen
class _Frozen:
    """attrs gives every frozen class this same `__setattr__`."""


def _copy_versioned(copier: Copier, value: Versioned) -> Versioned:
    duplicate = value._checkpoint() if copier.for_checkpoint else value._clone(copier)
    copier.copies[id(value)] = duplicate
    return duplicate


def _copy_flat(copier: Copier, value: T) -> T:
    duplicate = copier.copies[id(value)] = copy.copy(value)
    return duplicate


def _copy_sequence(copier: Copier, value: list[Any] | deque[Any]) -> list[Any] | deque[Any]:
    duplicate = _copy_flat(copier, value)
    if not ATOMS.issuperset(map(type, value)):
        duplicate.clear()
        duplicate.extend([copier(item) for item in value])
    return duplicate


def _copy_dict(copier: Copier, value: dict[Any, Any]) -> dict[Any, Any]:
    duplicate = _copy_flat(copier, value)
    for key, item in value.items():
        if type(item) not in ATOMS and (copied := copier(item)) is not item:
            duplicate[key] = copied
    return duplicate


def _copy_tuple(copier: Copier, value: tuple[Any, ...]) -> tuple[Any, ...]:
    if ATOMS.issuperset(map(type, value)):
        return value
    items = [copier(item) for item in value]
    if all(new is old for new, old in zip(items, value, strict=True)):
        return value
    return tuple.__new__(type(value), items)


@lru_cache(maxsize=4096)
def slots_of(kind: type) -> list[str]:
    return [
        name
        for base in kind.__mro__
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType)
    ]


def _record_copier(kind: type) -> Callable[[Copier, Any], Any]:
    slots, frozen = slots_of(kind), _is_frozen(kind)

    def copy_record(copier: Copier, value: Any) -> Any:
        # Neither __init__ nor __setattr__ runs: converters and validators have had their say.
        duplicate: Any = object.__new__(kind)
        copier.copies[id(value)] = duplicate
        fields = {}
        for name in slots:
            try:  # Not getattr, which would compute a cached_property of attrs.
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


def field_names(kind: type) -> list[str]:
    """Of an attrs class, a dataclass or a pydantic model. Any other class has none."""
    if is_model(kind):
        return list(kind.__pydantic_fields__)  # type: ignore[attr-defined]
    if attrs.has(kind):
        return list(attrs.fields_dict(kind))
    return (
        [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    )
