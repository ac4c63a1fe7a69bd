"""The codecs of scalars: numbers, refs, and the values that are stored as strings."""

from __future__ import annotations

import math
from base64 import b64decode, b64encode
from collections.abc import Callable
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import cached_property
from pathlib import PurePath
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from ..values import Address, Blob
from .context import Host, codec_context, require_round_trip_check
from .mismatch import TypeMismatch
from .traversal import difference
from .type_codec import TAG, TAGGED_VALUE, Json, TypeCodec
from .type_hints import TypeHint


class NativeCodec(TypeCodec):
    """The codec of None, bool, int and str, which JSON holds unchanged."""

    @cached_property
    def unchanged_types(self) -> frozenset[type]:
        return frozenset({self.cls})

    def write(self, value: object) -> Json:
        if type(value) is not self.cls:
            raise self.wrong_value(value)
        if type(value) is str:
            codec_context.get().allowance -= len(value)
        return value

    def read(self, data: Json) -> object:
        if type(data) is not self.cls:
            raise self.wrong_data(data)
        return data


class FloatCodec(TypeCodec):
    """Type checkers accept an int as a float, so this codec does too. The int stays an int."""

    def can_write(self, value: object) -> bool:
        return type(value) in (float, int)

    def write(self, value: object) -> Json:
        if (type(value) is float and math.isfinite(value)) or type(value) is int:
            return value
        return super().write(value)

    def read(self, data: Json) -> object:
        return data if type(data) is float else super().read(data)

    def to_json(self, value: float) -> Json:
        return str(value)

    def can_read(self, other_tag: str) -> bool:
        return other_tag == "int"

    def from_json(self, data: Json) -> object:
        if self.can_write(data):
            return data
        if data not in ("nan", "inf", "-inf"):
            raise self.wrong_data(data)
        return float(data)


class TextCodec(TypeCodec):
    """The codec of a type that is stored as a string: a path, or one of `TEXT_FORMATS`."""

    def __init__(self, hint: TypeHint) -> None:
        super().__init__(hint)
        self._to_text, self._parse = TEXT_FORMATS.get(self.cls, (str, self.cls))
        if issubclass(self.cls, PurePath):
            self.tag = "Path"

    def can_write(self, value: object) -> bool:
        # A path may be of a subclass, because `Path()` makes a `PosixPath`.
        is_path = isinstance(value, PurePath) and isinstance(value, self.cls)
        return is_path or type(value) is self.cls

    def to_json(self, value: object) -> Json:
        context = codec_context.get()
        if isinstance(value, bytes | bytearray):
            context.spend(len(value))
            # Base64 would hide a secret from the usual check.
            refuse_secrets(value.decode("latin-1"), context.host)
            return self._to_text(value)
        context.spend(len(text := self._to_text(value)))
        with suppress(TypeMismatch):
            if difference(value, self.from_json(text)) is None:
                return text
        require_round_trip_check()  # The check reports where the value would change.
        return text

    def from_json(self, data: Json) -> object:
        if type(data) is not str:
            raise self.wrong_data(data)
        try:
            return self._parse(data)
        except (ValueError, ArithmeticError, LookupError):
            raise self.wrong_data(data) from None


class RefCodec(TypeCodec):
    def can_write(self, value: object) -> bool:
        return isinstance(value, Address)

    def to_json(self, value: Address) -> Json:
        if not codec_context.get().host.owns(value):
            raise TypeMismatch(f"is a ref to {value.path} in another system")
        return value.path

    def from_json(self, data: Json) -> Address:
        if type(data) is not str:
            raise self.wrong_data(data)
        return codec_context.get().host.address_of(data)


class BlobCodec(TypeCodec):
    """Writes a blob as its digest, its size, and then its data unless that is left out."""

    def to_json(self, value: Blob) -> Json:
        context = codec_context.get()
        if value.data is None or context.omits_blob_data:
            return [value.digest, value.size]
        refuse_secrets(value.data.decode("latin-1"), context.host)
        return [value.digest, value.size, b64encode(value.data).decode()]

    def from_json(self, data: Json) -> Blob:
        match data:
            case [str(digest), int(size)]:
                return Blob(digest, size)
            case [str(digest), int(), str(text)]:
                with suppress(ValueError):
                    if (blob := Blob.of(b64decode(text))).digest == digest:
                        return blob
        raise TypeMismatch("holds content that does not match its digest")


def without_blob_data(data: Json) -> Json:
    """Replace each blob in encoded JSON by its reference."""
    if isinstance(data, list):
        return [without_blob_data(item) for item in data]
    if not isinstance(data, dict):
        return data
    if data.get(TAG) == "Blob" and TAGGED_VALUE in data:
        return data | {TAGGED_VALUE: data[TAGGED_VALUE][:2]}
    return {key: without_blob_data(item) for key, item in data.items()}


def refuse_secrets(text: str, host: Host) -> None:
    if host.has_secret(text):
        raise TypeMismatch("contains a value that a semaphore lends, which is a secret")


def _format_with_zone(value: datetime | time) -> str:
    """Keep the zone's name, as in RFC 9557, so that later arithmetic follows daylight saving."""
    zone = value.tzinfo.key if isinstance(value.tzinfo, ZoneInfo) else None
    return value.isoformat() + (f"[{zone}]" if zone else "")


def _parse_datetime(text: str) -> datetime:
    stamp, _, zone = text.removesuffix("]").partition("[")
    moment = datetime.fromisoformat(stamp)
    if not zone:
        return moment
    for fold in (0, 1):
        local = moment.replace(tzinfo=ZoneInfo(zone), fold=fold)
        if local.utcoffset() == moment.utcoffset():
            return local
    return moment.astimezone(ZoneInfo(zone))  # The zone's rules changed after it was stored.


def _parse_time(text: str) -> time:
    stamp, _, zone = text.removesuffix("]").partition("[")
    moment = time.fromisoformat(stamp)
    return moment.replace(tzinfo=ZoneInfo(zone)) if zone else moment


_MICROSECOND = timedelta(microseconds=1)

# For each type, the function that writes a value as a string and the function that parses it.
TEXT_FORMATS: dict[type, tuple[Callable[[Any], str], Callable[[str], object]]] = {
    bytes: (lambda value: b64encode(value).decode(), lambda text: b64decode(text, validate=True)),
    bytearray: (
        lambda value: b64encode(value).decode(),
        lambda text: bytearray(b64decode(text, validate=True)),
    ),
    complex: (str, complex),
    Decimal: (str, Decimal),
    UUID: (str, UUID),
    datetime: (_format_with_zone, _parse_datetime),
    date: (date.isoformat, date.fromisoformat),
    time: (_format_with_zone, _parse_time),
    timedelta: (
        lambda value: f"{value // _MICROSECOND}us",
        lambda text: int(text.removesuffix("us")) * _MICROSECOND,
    ),
}
