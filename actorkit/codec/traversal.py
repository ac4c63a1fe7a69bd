"""Walks through a value, whatever its declared type, to estimate its size or to compare it."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable
from decimal import Decimal
from functools import cached_property, lru_cache
from itertools import chain, islice, repeat
from typing import Any

from ..base import Exit
from ..values import Log, Table, field_names, is_record, paced
from .mismatch import TypeMismatch

MAX_JSON_BYTES = 64 * 2**20
MAX_DEPTH = 100

_FEW_PARTS, _MANY_PARTS = 8, 100
_SMALL_TYPES = frozenset({type(None), bool, int, float})
_COMPARED_BY_EQUALITY = frozenset({type(None), bool, int, str, bytes})


def _record_fields(value: object) -> list[str] | None:
    cls: type = type(value)
    return fields_of_class(cls)


@lru_cache(maxsize=4096)
def fields_of_class(cls: type) -> list[str] | None:
    return field_names(cls) if is_record(cls) else None


def too_large() -> TypeMismatch:
    return TypeMismatch(f"is over the limit of {MAX_JSON_BYTES // 2**20} MB as JSON")


def too_deep() -> TypeMismatch:
    return TypeMismatch(f"is nested more than {MAX_DEPTH} deep, or contains itself")


def is_larger(value: object, limit: int) -> bool:
    return minimum_size(value, limit) > limit


def minimum_size(
    value: object, limit: int, is_skipped: Callable[[type], bool] | None = None
) -> int:
    """Return a rough lower bound of the size as JSON. The count stops once it is over `limit`.

    The instances of a class for which `is_skipped` is true count as empty.
    """
    return _minimum_size((value,), 0, {}, is_skipped, limit)


def _minimum_size(
    parts: Collection[Any],
    depth: int,
    sizes: dict[int, int],
    is_skipped: Callable[[type], bool] | None,
    limit: int,
) -> int:
    """`sizes` holds the size of each container by its id, so a shared one is walked only once."""
    size = len(parts)
    if size > limit or (size > _FEW_PARTS and _SMALL_TYPES.issuperset(map(type, parts))):
        return 2 * size
    for part in paced(parts, 2) if size > _MANY_PARTS or len(sizes) > _MANY_PARTS else parts:
        cls: type = type(part)
        if cls is str or cls is bytes or cls is bytearray:
            size += len(part)
        elif cls in _SMALL_TYPES or (is_skipped is not None and is_skipped(cls)):
            continue
        elif (key := id(part)) in sizes:
            size += sizes[key]
        elif depth >= MAX_DEPTH:
            raise too_deep()
        else:
            inner = part if cls is list or cls is tuple else _parts_function(cls)(part)
            if type(inner) is not list and type(inner) is not tuple:
                inner = list(islice(inner, limit + 1 if limit < sys.maxsize else None))
            sizes[key] = _minimum_size(inner, depth + 1, sizes, is_skipped, limit)
            size += sizes[key]
        if size > limit:
            break
    return size


def _parts(value: object) -> Iterable[object]:
    cls: type = type(value)
    return _parts_function(cls)(value)


@lru_cache(maxsize=4096)
def _parts_function(cls: type) -> Callable[[Any], Iterable[object]]:
    if (names := fields_of_class(cls)) is not None:
        return lambda record: list(map(getattr, repeat(record), names, repeat(None)))
    if issubclass(cls, dict):
        return lambda mapping: chain(mapping, mapping.values())
    if issubclass(cls, list | tuple | set | frozenset | deque):
        return iter
    if issubclass(cls, Log):
        return Log._plain_items
    if issubclass(cls, Table):
        return lambda table: chain.from_iterable(table._plain_items())
    return lambda other: ()


def difference(one: object, other: object, *, exactly: bool = False) -> str | None:
    """Return the path to the first part that differs in value or type, or None if none does.

    With `exactly`, a possible difference counts too. Equal values must then have the same `repr`,
    and two `Log`s or `Table`s are the same only if they are based on the same version.
    """
    cls = type(one)
    if one is other:
        return None
    if cls is not type(other):
        return ""
    if cls in _COMPARED_BY_EQUALITY:
        return None if one == other else ""
    if isinstance(one, Exit) and isinstance(other, Exit) and not exactly:  # Errors are never equal.
        return None if (one.path, one.reason) == (other.path, other.reason) else ""
    if exactly and isinstance(one, Log | Table) and isinstance(other, Log | Table):
        return None if one._base is other._base else ""
    if (names := _record_fields(one)) is not None:
        for name in names:
            left, right = getattr(one, name, None), getattr(other, name, None)
            if (place := difference(left, right, exactly=exactly)) is not None:
                return f".{name}{place}"
        extras, other_extras = extra_attributes(one), extra_attributes(other)
        for name in extras | other_extras:
            if (
                name not in other_extras
                or difference(extras.get(name), other_extras[name]) is not None
            ):
                return f".{name} (which is not a field)"
        return None
    if isinstance(one, list | tuple | deque | dict | Log | Table):
        parts, other_parts = list(_parts(one)), list(_parts(other))
        if len(parts) != len(other_parts):
            return ""
        for pair in paced(zip(parts, other_parts, strict=True), 2):
            if (place := difference(*pair, exactly=exactly)) is not None:
                return f"[...]{place}"
        return None
    if isinstance(one, float | complex | Decimal):  # Comparing the text makes NaN equal itself.
        return None if repr(one) == repr(other) else ""
    return None if one == other and not (exactly and repr(one) != repr(other)) else ""


def extra_attributes(record: object) -> dict[str, object]:
    """Return the attributes that are not fields. Only the record's constructor can restore them."""
    names, cls = _record_fields(record) or (), type(record)
    extras = {
        name: value
        for name, value in getattr(record, "__dict__", {}).items()
        if name not in names and not isinstance(getattr(cls, name, None), cached_property)
    }
    extras.pop("__orig_class__", None)
    for hidden in ("__pydantic_extra__", "__pydantic_private__"):
        extras |= getattr(record, hidden, None) or {}
    return extras
