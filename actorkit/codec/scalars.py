"""The codecs of values that have no parts."""

from __future__ import annotations

import math
from base64 import b64decode, b64encode
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import PurePath
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from .context import Host, codec_context, require_round_trip_check
from .type_codec import Json, TypeCodec, TypeMismatch


class NativeCodec(TypeCodec):
    """None, bool, int or str."""

    def write(self, value: Any) -> Json:
        if type(value) is not self.cls:
            raise self.wrong_value(value)
        return value

    def read(self, data: Json) -> Any:
        if type(data) is not self.cls:
            raise self.wrong_data(data)
        return data


class FloatCodec(TypeCodec):
    """An int is a float to a type checker, so it is accepted, and stays an int."""

    def holds(self, value: object) -> bool:
        return type(value) in (float, int)

    def to_json(self, value: float) -> Json:
        return value if type(value) is int or math.isfinite(value) else str(value)

    def accepts(self, tag: str) -> bool:
        return tag == "int"

    def from_json(self, data: Json) -> Any:
        if self.holds(data):
            return data
        if data not in ("nan", "inf", "-inf"):
            raise self.wrong_data(data)
        return float(data)


class TextCodec(TypeCodec):
    def __init__(self, kind: Any, show: Callable[[Any], str], parse: Callable[[str], Any]) -> None:
        super().__init__(kind)
        self._show, self._parse = show, parse
        if issubclass(self.cls, PurePath):
            self.tag = "Path"

    def holds(self, value: object) -> bool:
        # Path() makes a PosixPath.
        is_path = isinstance(value, PurePath) and isinstance(value, self.cls)
        return is_path or type(value) is self.cls

    def to_json(self, value: Any) -> Json:
        require_round_trip_check()
        if isinstance(value, bytes | bytearray):  # Base64 would hide it from the usual check.
            refuse_secrets(value.decode("latin-1"), codec_context.get().host)
        return self._show(value)

    def from_json(self, data: Json) -> Any:
        if type(data) is not str:
            raise self.wrong_data(data)
        try:
            return self._parse(data)
        except (ValueError, ArithmeticError, LookupError):
            raise self.wrong_data(data) from None


def refuse_secrets(text: str, host: Host) -> None:
    if host.has_secret(text):
        raise TypeMismatch("contains a value that a semaphore lends, which is a secret")


def _show_zoned(value: datetime | time) -> str:
    """RFC 9557: the zone's name is kept, so that later arithmetic knows of summer time."""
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
    return moment.astimezone(ZoneInfo(zone))  # The zone's rules have changed since.


def _parse_time(text: str) -> time:
    stamp, _, zone = text.removesuffix("]").partition("[")
    moment = time.fromisoformat(stamp)
    return moment.replace(tzinfo=ZoneInfo(zone)) if zone else moment


_MICROSECOND = timedelta(microseconds=1)

TEXTS: dict[type, tuple[Callable[[Any], str], Callable[[str], Any]]] = {
    bytes: (lambda value: b64encode(value).decode(), lambda text: b64decode(text, validate=True)),
    bytearray: (
        lambda value: b64encode(value).decode(),
        lambda text: bytearray(b64decode(text, validate=True)),
    ),
    complex: (str, complex),
    Decimal: (str, Decimal),
    UUID: (str, UUID),
    datetime: (_show_zoned, _parse_datetime),
    date: (date.isoformat, date.fromisoformat),
    time: (_show_zoned, _parse_time),
    timedelta: (
        lambda value: f"{value // _MICROSECOND}us",
        lambda text: int(text.removesuffix("us")) * _MICROSECOND,
    ),
}
