"""Converts between JSON data and JSON text.

The text is always ASCII, because a str may hold lone surrogates, which UTF-8 cannot encode.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import cached_property
from typing import Any


class _Msgspec:
    """Imports msgspec at its first use, because only a program with a store needs it."""

    @cached_property
    def encode(self) -> Callable[[object], bytes]:
        import msgspec

        return msgspec.json.Encoder().encode

    @cached_property
    def decode(self) -> Callable[[str | bytes], Any]:
        import msgspec

        return msgspec.json.Decoder().decode


_MSGSPEC = _Msgspec()
_DELETE = 0x7F  # The only ASCII character that `json` escapes and msgspec does not.

dumps = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode
"""Return text that stays the same in every release, or raise if the data is not valid JSON."""


def fast_dumps(data: object) -> str:
    """Return the text of data that is known to be valid JSON, several times faster than `dumps`.

    Strings are escaped as by `dumps`, but a float may be spelled differently: 1e16 for 1e+16.
    """
    try:
        text = _MSGSPEC.encode(data)
    except (ValueError, TypeError):  # A surrogate, or a subclass of str.
        return dumps(data)
    return text.decode() if text.isascii() and _DELETE not in text else dumps(data)


def loads(text: str | bytes) -> Any:
    """Return the same data as `json.loads`, and raise the same errors."""
    try:
        return _MSGSPEC.decode(text)
    except (ValueError, TypeError):  # msgspec refuses lone surrogates, NaN and infinities.
        return json.loads(text)


def has_surrogates(data: object) -> bool:
    try:
        _MSGSPEC.encode(data)
    except UnicodeEncodeError:
        return True
    return False
