"""Questions about a value that do not depend on its declared type."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection
from decimal import Decimal
from functools import cached_property, lru_cache
from typing import Any

from ..values import Log, Table, Versioned, field_names, is_record
from .type_codec import TypeMismatch

MOST_BYTES = 64 * 2**20
MOST_LEVELS = 100

_SMALL = frozenset({type(None), bool, int, float})
_EXACT = frozenset({type(None), bool, int, str, bytes})


def _record_fields(value: object) -> list[str] | None:
    kind: type = type(value)
    return _fields_of_class(kind)


@lru_cache(maxsize=4096)
def _fields_of_class(kind: type) -> list[str] | None:
    return field_names(kind) if is_record(kind) else None


def too_large() -> TypeMismatch:
    return TypeMismatch(f"is over the limit of {MOST_BYTES // 2**20} MB as JSON")


def check_size(value: object, *, skip_versioned: bool) -> None:
    """Refuse at once what would take long to write, only to be refused then."""
    if _least_bytes((value,), 0, {}, skip_versioned, MOST_BYTES) > MOST_BYTES:
        raise too_large()


def is_larger(value: object, most: int) -> bool:
    return _least_bytes((value,), 0, {}, False, most) > most


def _least_bytes(
    parts: Collection[Any], level: int, known: dict[int, int], skip: bool, most: int
) -> int:
    """`known` has the size of each container so far: one that is shared is walked only once."""
    size = len(parts)
    if size > most or (size > 8 and _SMALL.issuperset(map(type, parts))):
        return 2 * size
    for part in parts:
        kind = type(part)
        if kind is str or kind is bytes or kind is bytearray:
            size += len(part)
        elif kind in _SMALL or (skip and isinstance(part, Versioned)):
            continue
        elif id(part) in known:
            size += known[id(part)]
        elif level >= MOST_LEVELS:
            raise TypeMismatch(f"is nested more than {MOST_LEVELS} deep, or contains itself")
        else:
            known[id(part)] = _least_bytes(_parts(part), level + 1, known, skip, most)
            size += known[id(part)]
        if size > most:
            break
    return size


def _parts(value: Any) -> Collection[Any]:
    if (names := _record_fields(value)) is not None:
        return [getattr(value, name, None) for name in names]
    if isinstance(value, list | tuple | set | frozenset | deque):
        return value
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, Log):
        return value._plain_items()
    if isinstance(value, Table):
        return [part for pair in value._plain_items() for part in pair]
    return ()


def difference(one: Any, other: Any, *, exactly: bool = False) -> str | None:
    """Where two values are unequal or of different types; None if nowhere.

    With `exactly`, doubt counts as a difference: 1.0 is not 1.00, and no `Log` is looked into.
    """
    kind: Any = type(one)
    if one is other:
        return None
    if kind is not type(other):
        return ""
    if kind in _EXACT:
        return None if one == other else ""
    if exactly and isinstance(one, Log | Table) and isinstance(other, Log | Table):
        return None if one._draft.base is other._draft.base else ""
    if (names := _record_fields(one)) is not None:
        for name in names:
            ones, others = getattr(one, name, None), getattr(other, name, None)
            if (place := difference(ones, others, exactly=exactly)) is not None:
                return f".{name}{place}"
        ones, others = other_attributes(one), other_attributes(other)
        for name in ones | others:
            if name not in others or difference(ones.get(name), others[name]) is not None:
                return f".{name} (which is not a field)"
        return None
    if isinstance(one, list | tuple | deque | dict | Log | Table):
        ones, others = _parts(one), _parts(other)
        if len(ones) != len(others):
            return ""
        for pair in zip(ones, others, strict=True):
            if (place := difference(*pair, exactly=exactly)) is not None:
                return f"[...]{place}"
        return None
    if isinstance(one, float | complex | Decimal):  # By its text, NaN equals itself.
        return None if repr(one) == repr(other) else ""
    return None if one == other and not (exactly and repr(one) != repr(other)) else ""


def other_attributes(record: Any) -> dict[str, Any]:
    """What a record holds beside its fields. Only its own constructor could bring that back."""
    names, kind = _record_fields(record) or (), type(record)
    own = {
        name: value
        for name, value in getattr(record, "__dict__", {}).items()
        if name not in names and not isinstance(getattr(kind, name, None), cached_property)
    }
    own.pop("__orig_class__", None)
    for hidden in ("__pydantic_extra__", "__pydantic_private__"):
        own |= getattr(record, hidden, None) or {}
    return own
