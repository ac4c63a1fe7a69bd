"""Converts values to JSON for the trace.

A value that a replay must get back is encoded exactly, by its declared type. Other values are
encoded only for display and comparison.
"""

from __future__ import annotations

import inspect
import json
import math
from collections import deque
from collections.abc import Callable, Iterator
from enum import Enum
from functools import lru_cache
from itertools import islice
from operator import attrgetter, methodcaller
from pathlib import PurePath
from types import FunctionType, MethodType
from typing import Any, Literal
from zlib import crc32

import attrs

from ..codec import TAG, TAGGED_VALUE, TEXT_FORMATS, Json, arguments_by_name, is_larger
from ..core import Effect, Ref, codec_for
from ..masking import is_secret_name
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
SMALL_CODEC = codec_for(None, omits_blob_data=True, only_small=True)
"""It refuses a value that is not small, which saves measuring all the others first."""
LARGEST_SMALL_VALUE = 200_000
"""No value that `SMALL_CODEC` accepts is larger, as `is_larger` measures it."""

_MAX_INT_BITS = 14_284  # Python refuses to print or to parse an integer of over 4,300 digits.
_PREVIEW_ITEMS = 20
_PREVIEW_LEVELS = 3
# A preview keeps more text than is shown, so that no secret is cut in two before it is masked.
_PREVIEW_TEXT = LONGEST_INLINE + 10_000
_PARTS_SEARCHED_FOR_SECRETS = 2000

_Form = Literal["text", "wrapper", "list", "set", "pairs", "opaque"]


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
    if value is None:
        return None
    return encode_exactly(value, lambda: plain_json(value), max_bytes)


def plain_json(value: object) -> Json:
    return _to_plain_json(value, None, -1)


def preview(value: object) -> Json:
    try:
        return _to_plain_json(value, _PREVIEW_ITEMS, _PREVIEW_LEVELS)
    except Exception:
        return f"<{type(value).__name__}>"


def secret_fields(value: object) -> Iterator[tuple[str, str]]:
    """Yield the name and the text of each secret field among a few thousand parts of the value.

    The containers take turns to give a part, so a large one does not hide a small, deep one.
    """
    unfinished: deque[tuple[str, Iterator[tuple[object, Any]]]] = deque([("", iter([(0, value)]))])
    for _ in range(_PARTS_SEARCHED_FOR_SECRETS):
        if not unfinished:
            return
        outer_field, parts = container = unfinished.popleft()
        if (part := next(parts, None)) is None:
            continue
        unfinished.append(container)
        key, item = part
        field = key if type(key) is str and not is_secret_name(outer_field) else outer_field
        kind: type = type(item)
        form, convert = _form_of(kind)
        if form == "pairs":
            unfinished.append((field, iter(convert(item))))
        elif form in ("list", "set"):
            unfinished.append((field, enumerate(convert(item))))
        elif kind is str and is_secret_name(field):
            yield field, item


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
    form, convert = _form_of(kind)
    if form == "text":
        return convert(value)
    if form == "wrapper":
        return _to_plain_json(convert(value), limit, levels)
    if not levels:
        return "…"
    if form == "opaque":
        return f"<{kind.__name__}>"
    parts = islice(convert(value), limit)
    if form == "pairs":
        return {_escaped_key(key): _to_plain_json(item, limit, levels - 1) for key, item in parts}
    items = [_to_plain_json(item, limit, levels - 1) for item in parts]
    return sorted(items, key=repr) if form == "set" else items


@lru_cache(maxsize=4096)
def _form_of(kind: type) -> tuple[_Form, Callable[[Any], Any]]:
    """Return how a class is shown, and the function that gives a value's text or its parts."""
    if issubclass(kind, bytes | bytearray):
        # The checksum is too short to reveal the bytes.
        return "text", lambda value: f"<{len(value):,} bytes, {crc32(value) & 0xFFFF:04x}>"
    if issubclass(kind, Blob):
        return "text", repr
    if issubclass(kind, Enum):
        return "wrapper", attrgetter("value")
    if issubclass(kind, PurePath | Ref):
        return "text", attrgetter("path") if issubclass(kind, Ref) else str
    if kind in TEXT_FORMATS:
        return "text", TEXT_FORMATS[kind][0]
    if issubclass(kind, Log | Table):
        return "list" if issubclass(kind, Log) else "pairs", methodcaller("_plain_items")
    if issubclass(kind, list | tuple | deque | set | frozenset):
        return "set" if issubclass(kind, set | frozenset) else "list", iter
    if issubclass(kind, dict):
        return "pairs", methodcaller("items")
    return ("pairs", _field_reader(kind)) if is_record(kind) else ("opaque", type)


def _field_reader(kind: type) -> Callable[[object], Iterator[tuple[str, object]]]:
    added, labels = defaults_of_added_fields(kind), label_fields(kind)
    names = [name for name in field_names(kind) if name not in labels]

    def shown_fields(record: object) -> Iterator[tuple[str, object]]:
        for name in names:
            item = getattr(record, name, None)
            if name not in added or item != added[name]:
                yield name, item

    return shown_fields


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
