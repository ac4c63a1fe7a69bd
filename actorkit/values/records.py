"""Recognises records, which are attrs classes, dataclasses and pydantic models."""

from __future__ import annotations

import dataclasses
from functools import lru_cache
from types import MemberDescriptorType
from typing import Any

import attrs

# The locks, events and streams of these libraries are attrs classes or dataclasses. They must not
# be copied, because a copy would not be connected to the original.
_LIBRARIES_OF_HANDLES = ("anyio", "asyncio", "trio")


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


def is_frozen(cls: Any) -> bool:
    if is_model(cls):
        return False  # Even a frozen model holds a mutable set of the fields that were given.
    if attrs.has(cls):
        return bool(cls.__setattr__ is _Frozen.__setattr__)
    return bool(cls.__dataclass_params__.frozen)


@attrs.frozen
class _Frozen:
    """attrs gives every frozen class this same `__setattr__`."""


@lru_cache(maxsize=4096)
def slots_of(cls: type) -> list[str]:
    return [
        name
        for base in cls.__mro__
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType)
    ]


def field_names(cls: type) -> list[str]:
    """Return the fields of an attrs class, dataclass or pydantic model. Other classes have none."""
    if is_model(cls):
        return list(cls.__pydantic_fields__)  # type: ignore[attr-defined]
    if attrs.has(cls):
        return list(attrs.fields_dict(cls))
    return (
        [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    )
