"""Writes a value as text for a model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence, Set, ValuesView
from itertools import islice
from typing import Any

import msgspec

from ...values import ATOMS, field_names, is_model

_MAX_ITERATED = 10_000
# The `str` of a table or an array leaves out most of a large value, and these methods give the
# whole value. In a class from another package, a method of the same name may write a file.
_PACKAGES = frozenset(["array", "jax", "jaxlib", "numpy", "pandas", "polars", "pyarrow", "torch"])
_CSV_METHODS = ("to_csv", "write_csv")
_LIST_METHODS = ("tolist", "to_list", "to_pylist")


def rendered(value: object) -> str:
    """Return text unchanged, a table as CSV, and any other value as JSON."""
    if isinstance(value, str):
        return value
    if isinstance(table := _exported(value, _CSV_METHODS), str):
        return table
    try:
        # A set's order differs between processes, and a re-run must write the same text.
        encoder = _SORTING_ENCODER if _contains_set(value) else _ENCODER
        return encoder.encode(value).decode()
    except (TypeError, ValueError, RecursionError):
        return repr(value)


def _exported(value: object, methods: tuple[str, ...]) -> object:
    """Return the result of the first of these methods that the value has, or None."""
    for cls in type(value).__mro__:
        if cls.__module__.partition(".")[0] in _PACKAGES:
            name = next((name for name in methods if hasattr(cls, name)), None)
            if name == "to_csv" and _has_default_index(value):
                return getattr(value, name)(index=False)
            return name and getattr(value, name)()
    return None


def _has_default_index(table: Any) -> bool:
    """Whether the index of a pandas table only counts its rows."""
    index = table.index
    is_unnamed_count = index.names == [None] and index.dtype.kind == "i"
    return bool(is_unnamed_count and index.tolist() == [*range(len(index))])


def _encode_hook(value: Any) -> object:
    if is_model(type(value)):
        return value.model_dump()
    if (exported := _exported(value, _CSV_METHODS + _LIST_METHODS)) is not None:
        return exported
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Iterator):
        items = list(islice(value, _MAX_ITERATED + 1))
        if len(items) > _MAX_ITERATED:
            items[-1] = f"[Only the first {_MAX_ITERATED} items are shown.]"
        return items
    return list(value) if isinstance(value, Sequence | Set | ValuesView) else str(value)


def _contains_set(value: object) -> bool:
    if type(value) in ATOMS or isinstance(value, set | frozenset):
        return type(value) not in ATOMS
    if isinstance(value, Mapping | list | tuple):
        return any(map(_contains_set, value.values() if isinstance(value, Mapping) else value))
    return any(_contains_set(getattr(value, name, None)) for name in field_names(type(value)))


_ENCODER = msgspec.json.Encoder(enc_hook=_encode_hook)
_SORTING_ENCODER = msgspec.json.Encoder(enc_hook=_encode_hook, order="deterministic")


def json_values(value: object) -> object:
    """Return the value as text, or as the JSON values that `rendered` would write."""
    try:
        return value if type(value) is str else msgspec.json.decode(rendered(value))
    except msgspec.DecodeError:
        return rendered(value)
