"""Converts between JSON data and JSON text.

The text is always ASCII, because a str may hold lone surrogates, which UTF-8 cannot encode.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import islice
from typing import Any

from ..values import can_pause, count_atoms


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

    @cached_property
    def split(self) -> Callable[[str | bytes], Any]:
        """Parse only the outermost array or object, and leave its parts as text."""
        import msgspec

        return msgspec.json.Decoder(dict[str, msgspec.Raw] | list[msgspec.Raw] | str).decode


_MSGSPEC = _Msgspec()
_PIECE_SIZE = 2**16
_FEW_PARTS = 64
_COST_OF_A_CALL = 32  # In characters.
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


def dumps_in_pieces(data: object) -> str:
    """Do the same as `fast_dumps`. Under `in_slices`, pause between the pieces of the text."""
    return "".join(_pieces_of(data)) if can_pause() else fast_dumps(data)


def _pieces_of(data: Any) -> Iterator[str]:
    """Write the parts of a container in groups, which grow for as long as their text is short."""
    if type(data) not in (list, dict) or not data:
        yield fast_dumps(data)
        return
    is_dict = type(data) is dict
    parts, group_size, separator = (
        iter(data.items() if is_dict else data),
        1,
        "{" if is_dict else "[",
    )
    while group := list(islice(parts, group_size)):
        if group_size > 1:
            text = fast_dumps(type(data)(group))[1:-1]
        elif is_dict:
            text = "".join([dumps(group[0][0]), ":", *_pieces_of(group[0][1])])
        else:
            text = "".join(_pieces_of(group[0]))
        yield from (separator, text)
        count_atoms(len(text))
        if len(data) > _FEW_PARTS:  # The fields of a record may differ greatly in size.
            group_size = max(1, min(2 * group_size, group_size * _PIECE_SIZE // len(text)))
        separator = ","
    yield "}" if is_dict else "]"


def loads(text: str | bytes) -> Any:
    """Return the same data as `json.loads`, and raise the same errors.

    Under `in_slices`, it pauses between the parts of a long text.
    """
    try:
        if len(text) > _PIECE_SIZE and can_pause():
            return _load_in_pieces(text)
        return _MSGSPEC.decode(text)
    except (ValueError, TypeError):  # msgspec refuses lone surrogates, NaN and infinities.
        return json.loads(text)


def _load_in_pieces(text: str | bytes) -> Any:
    if len(text) <= _PIECE_SIZE:
        count_atoms(len(text) + _COST_OF_A_CALL)
        return _MSGSPEC.decode(text)
    data = _MSGSPEC.split(text)
    count_atoms(len(text))
    if not isinstance(data, str):
        for place, part in data.items() if isinstance(data, dict) else enumerate(data):
            data[place] = _load_in_pieces(part)
    return data


def has_surrogates(data: object) -> bool:
    try:
        _MSGSPEC.encode(data)
    except UnicodeEncodeError:
        return True
    return False
