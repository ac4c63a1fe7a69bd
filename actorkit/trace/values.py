"""Converts values to JSON for the trace.

A value that a replay must get back is encoded exactly, by its declared type. Other values are
encoded only for display and comparison.
"""

from __future__ import annotations

import inspect
import json
import math
from collections import deque
from collections.abc import Callable, Iterable
from enum import Enum
from functools import lru_cache
from itertools import islice
from pathlib import PurePath
from types import FunctionType, MethodType
from typing import Any
from zlib import crc32

import attrs

from ..codec import TAG, TAGGED_VALUE, TEXT_FORMATS, Json, arguments_by_name, is_larger
from ..core import Effect, Ref, codec_for
from ..values import (
    Blob,
    Log,
    Table,
    defaults_of_added_fields,
    field_names,
    is_record,
    label_fields,
)

SUMMARY = "$summary"
"""Marks a dict that replaces a value. The dict has the full value's `key`, or why it was `lost`."""
LONGEST_INLINE = 300

# This codec belongs to no system, so it does not reject secrets. They are masked afterwards.
CODEC = codec_for(None, omits_blob_data=True)

_MAX_INT_BITS = 14_284  # Python refuses to print or to parse an integer of over 4,300 digits.
_PREVIEW_ITEMS = 20
_PREVIEW_LEVELS = 3
# A preview keeps more text than is shown, so that no secret is cut in two before it is masked.
_PREVIEW_TEXT = LONGEST_INLINE + 10_000


@attrs.frozen
class LostValue:
    preview: Json
    reason: str


def is_lost(value: Json) -> bool:
    return isinstance(value, dict) and SUMMARY in value


def reason_for_size(max_bytes: int) -> str:
    return f"it is larger than Tracing(largest={max_bytes:_})"


def encode_exactly(value: object, write: Callable[[], Json], max_bytes: int) -> Json | LostValue:
    try:
        if is_larger(value, max_bytes):
            return LostValue(preview(value), reason_for_size(max_bytes))
        return write()
    except Exception as error:
        return LostValue(preview(value), str(error))


def encode_for_display(value: object, max_bytes: int) -> Json | LostValue:
    if value is None or (type(value) is int and max_bytes and value.bit_length() <= _MAX_INT_BITS):
        return value
    return encode_exactly(value, lambda: _to_plain_json(value, None, -1), max_bytes)


def preview(value: object) -> Json:
    try:
        return _to_plain_json(value, _PREVIEW_ITEMS, _PREVIEW_LEVELS)
    except Exception:
        return f"<{type(value).__name__}>"


def arguments_of(effect: Effect) -> dict[str, object]:
    """Return the effect's arguments by parameter name, if its signature gives the names."""
    function, args, kwargs = effect.function, effect.args, effect.kwargs
    if function is None:
        return kwargs
    skipped = 0 if effect.to is None else 1  # A send has no argument for the handler's `self`.
    plain = function
    if type(function) is MethodType:
        plain, skipped = function.__func__, skipped + 1
    # Only plain functions are cached, because another callable could keep its actor alive.
    if type(plain) is FunctionType:
        names = _parameters_of_call(plain, skipped, len(args), *kwargs)
        if names is not None:
            given = dict(zip(names, args, strict=False))
            for name in names[len(args) :]:
                given[name] = kwargs[name]
            return given
    try:
        if effect.to is None:
            return dict(arguments_by_name(function, (args, kwargs)))
        return dict(islice(arguments_by_name(function, ((None, *args), kwargs)).items(), 1, None))
    except (TypeError, ValueError):
        return {"args": args, **kwargs}


@lru_cache(maxsize=4096)
def _parameters_of_call(
    function: Callable[..., object], skipped: int, positional: int, /, *keywords: str
) -> list[str] | None:
    """Return the parameter of each argument, or None if the arguments do not map one to one."""
    try:
        signature = inspect.signature(function)
        bound = signature.bind(*[None] * (skipped + positional), **dict.fromkeys(keywords))
    except (TypeError, ValueError):
        return None
    is_variadic = any(value is not None for value in bound.arguments.values())
    return None if is_variadic else list(bound.arguments)[skipped:]


def _to_plain_json(value: Any, limit: int | None, levels: int) -> Json:
    # Never use `repr`: it may show a client's key, or differ between runs.
    kind: type = type(value)
    if kind is str:
        return value if limit is None else value[:_PREVIEW_TEXT]
    if value is None or kind is bool or (kind is int and value.bit_length() <= _MAX_INT_BITS):
        return value
    if kind is float:
        return value if math.isfinite(value) else str(value)
    if isinstance(value, bytes | bytearray):
        # The checksum is too short to reveal the bytes.
        return f"<{len(value):,} bytes, {crc32(value) & 0xFFFF:04x}>"
    if isinstance(value, Blob):
        return repr(value)
    if isinstance(value, Enum):
        return _to_plain_json(value.value, limit, levels)
    if isinstance(value, PurePath | Ref):
        return value.path if isinstance(value, Ref) else str(value)
    if kind in TEXT_FORMATS:
        return TEXT_FORMATS[kind][0](value)
    if not levels:
        return "…"
    if isinstance(value, list | tuple | deque | Log | set | frozenset):
        items = value._plain_items() if isinstance(value, Log) else value
        parts = [_to_plain_json(item, limit, levels - 1) for item in islice(items, limit)]
        return sorted(parts, key=repr) if isinstance(value, set | frozenset) else parts
    pairs: Iterable[tuple[object, object]]
    if isinstance(value, dict | Table):
        pairs = value.items() if isinstance(value, dict) else value._plain_items()
    elif is_record(kind):
        added, labels = defaults_of_added_fields(kind), label_fields(kind)
        fields = ((it, getattr(value, it, None)) for it in field_names(kind) if it not in labels)
        pairs = ((name, item) for name, item in fields if name not in added or item != added[name])
    else:
        return f"<{kind.__name__}>"
    return {
        _escaped_key(key): _to_plain_json(item, limit, levels - 1)
        for key, item in islice(pairs, limit)
    }


def _escaped_key(key: object) -> str:
    text = key if isinstance(key, str) else str(preview(key))
    # Keys that begin with "$" are reserved for the trace and the codec.
    return f" {text}" if text.startswith("$") else text


def untagged(data: Json) -> Json:
    """Remove type tags and summary markers from stored JSON, so that people can read it."""
    if isinstance(data, list):
        return [untagged(item) for item in data]
    if not isinstance(data, dict):
        return data
    if SUMMARY in data:
        return data[SUMMARY]
    if TAG in data and TAGGED_VALUE in data:
        return untagged(data[TAGGED_VALUE])
    return {key: untagged(item) for key, item in data.items() if key != TAG}


def brief(data: Json, limit: int = LONGEST_INLINE) -> str:
    text = data if isinstance(data, str) else json.dumps(untagged(data), ensure_ascii=False)
    return text if len(text) <= limit else f"{text[: limit - 1]}…"


def unescaped(data: Json) -> Json:
    """Undo `_escaped_key`, which has changed keys such as `$ref` in a tool's schema."""
    if isinstance(data, dict):
        return {key.replace(" $", "$", 1): unescaped(item) for key, item in data.items()}
    return [unescaped(item) for item in data] if isinstance(data, list) else data
