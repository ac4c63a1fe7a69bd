"""Questions about a value that do not depend on its declared type."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection
from functools import lru_cache
from typing import Any

from ..checkpoints import field_names
from ..copying import is_record
from ..log import Log
from ..table import Table
from .form import Misfit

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


def too_large() -> Misfit:
    return Misfit(f"is over the limit of {MOST_BYTES // 2**20} MB as JSON")


def check_size(value: object, *, skip_versioned: bool) -> None:
    """Refuse at once what would take long to write, only to be refused then."""
    sizes: dict[int, int] = {}

    def least_bytes(value: Any, level: int) -> int:
        if type(value) in _SMALL:
            return 1
        if isinstance(value, str | bytes | bytearray):
            return len(value) + 2
        if (known := sizes.get(id(value))) is not None:
            return known
        if (skip_versioned and isinstance(value, Log | Table)) or not (parts := _parts(value)):
            return 1
        if level >= MOST_LEVELS:
            raise Misfit(f"is nested more than {MOST_LEVELS} deep, or contains itself")
        size = 2 * len(parts)
        if size <= MOST_BYTES and not _SMALL.issuperset(map(type, parts)):
            for part in parts:
                size += least_bytes(part, level + 1) - 1
                if size > MOST_BYTES:
                    break
        if size > MOST_BYTES:
            raise too_large()
        sizes[id(value)] = size
        return size

    if least_bytes(value, 0) > MOST_BYTES:
        raise too_large()


def _parts(value: Any) -> Collection[Any]:
    if isinstance(value, list | tuple | set | frozenset | deque):
        return value
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, Log):
        return value._plain_items()
    if isinstance(value, Table):
        return [part for pair in value._plain_items() for part in pair]
    return [getattr(value, name, None) for name in _record_fields(value) or ()]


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
        return None if _extras(one) == _extras(other) else ""
    if isinstance(one, list | tuple | deque | dict | Log | Table):
        ones, others = _parts(one), _parts(other)
        if len(ones) != len(others):
            return ""
        for pair in zip(ones, others, strict=True):
            if (place := difference(*pair, exactly=exactly)) is not None:
                return f"[...]{place}"
        return None
    if one != one and other != other:  # NaN.
        return None
    return None if one == other and not (exactly and repr(one) != repr(other)) else ""


def _extras(record: Any) -> tuple[Any, Any]:
    """What a pydantic model holds beside its fields."""
    return getattr(record, "__pydantic_extra__", None), getattr(
        record, "__pydantic_private__", None
    )
