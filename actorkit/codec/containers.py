"""The codecs of sequences, mappings, `Log` and `Table`."""

from __future__ import annotations

import json
import math
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from types import GenericAlias, NoneType
from typing import Any, Literal, get_args, get_origin

from ..base import explicit_name
from ..values import Address, Log, Table
from .context import ENTRIES_KEY, Entries, codec_context
from .scalars import TEXT_FORMATS
from .type_codec import (
    TAG,
    Json,
    TypeCodec,
    TypeMismatch,
    convert_at,
    convert_each,
    name_of_type,
    pack_pairs,
)
from .type_hints import TypeHint, field_hints, optional_keys

SEQUENCES = (list, tuple, set, frozenset, deque)
MAPPINGS = (dict, OrderedDict, Counter)
BUILT_IN = (
    NoneType,
    bool,
    int,
    float,
    str,
    *SEQUENCES,
    *MAPPINGS,
    *TEXT_FORMATS,
    Path,
    Address,
    Log,
    Table,
)
BUILT_IN_TAGS = frozenset(explicit_name(each) or name_of_type(each) for each in BUILT_IN)

_CodecOf = Callable[[Any], TypeCodec]
# The name of the method of `TypeCodec` that converts each item.
_Direction = Literal["write", "read"]

# For each declared item type, the types of the items that are already valid JSON.
_NEED_NO_CONVERSION: dict[TypeHint, set[type]] = {
    int: {int},
    str: {str},
    float: {int, float},
    Any: {NoneType, bool, int, str, float},
}


class Pair(tuple[object, object]):
    """The key and the value of one entry of a scratchpad's `Table`. It is stored without a tag."""

    __slots__ = ()


def _type_arguments(hint: TypeHint, count: int) -> tuple[TypeHint, ...]:
    return (*get_args(hint), *[Any] * count)[:count]


class ContainerCodec(TypeCodec):
    """A codec of values that have parts. `codec_of` is passed in to avoid an import cycle."""

    def __init__(self, hint: TypeHint, codec_of: _CodecOf) -> None:
        super().__init__(hint)
        self._codec_of = codec_of


class SequenceCodec(ContainerCodec):
    def __init__(self, hint: TypeHint, codec_of: _CodecOf) -> None:
        super().__init__(hint, codec_of)
        args = get_args(hint)
        # A tuple of fixed length declares a type for each position.
        self._position_hints = (
            args if self.cls in (tuple, Pair) and args and args[-1] is not ... else None
        )
        (self._item_hint,) = _type_arguments(hint, 1)

    def can_read(self, other_tag: str) -> bool:
        return other_tag in ("list", "tuple", "set", "frozenset", "deque", "Log")

    def tagged(self, data: Json) -> Json:
        return data if self.cls is Pair else super().tagged(data)

    def to_json(self, value: Collection[object]) -> Json:
        if getattr(value, "maxlen", None) is not None:
            raise TypeMismatch(
                "is a deque with a maxlen, which would be lost: use a Log and trim it"
            )
        items = self._convert("write", value)
        if self.cls in (set, frozenset):  # Equal sets must give the same text in every process.
            items.sort(key=json.dumps)
        return items

    def from_json(self, data: Json) -> Collection[object]:
        if not isinstance(data, list):
            raise self.wrong_data(data)
        try:
            value: Collection[object] = self.cls(self._convert("read", data))
        except TypeError:
            raise self.wrong_data(data) from None
        if len(value) < len(data):
            raise self.mismatch("but has repeated items")
        return value

    def _convert(self, direction: _Direction, items: Collection[object]) -> list[object]:
        if self._position_hints is None:
            if self._need_no_conversion(items):
                return list(items)
            return convert_each(getattr(self._codec_of(self._item_hint), direction), items)
        if len(items) != len(self._position_hints):
            raise self.mismatch(f"but has {len(items)} items")
        hints = iter(self._position_hints)
        return convert_each(
            lambda item: getattr(self._codec_of(next(hints)), direction)(item), items
        )

    def _need_no_conversion(self, items: Collection[Any]) -> bool:
        types = set(map(type, items))
        if not types <= _NEED_NO_CONVERSION.get(self._codec_of(self._item_hint).hint, set()):
            return False
        return float not in types or (types == {float} and all(map(math.isfinite, items)))


class MappingCodec(ContainerCodec):
    def can_read(self, other_tag: str) -> bool:
        return other_tag in ("dict", "OrderedDict", "Counter", "Table")

    def to_json(self, value: Mapping[object, object]) -> Json:
        return pack_pairs(self._convert("write", value.items()))

    def from_json(self, data: Json) -> object:
        if isinstance(data, dict) and TAG not in data:
            return self.cls(dict(self._convert("read", data.items())))
        if isinstance(data, list) and all(type(pair) is list and len(pair) == 2 for pair in data):
            return self.cls(dict(self._convert("read", data)))
        raise self.wrong_data(data)

    @cached_property
    def _codecs(self) -> list[TypeCodec]:
        return [self._codec_of(hint) for hint in _type_arguments(self.hint, 2)]

    def _convert(self, direction: _Direction, pairs: Iterable[Any]) -> list[Any]:
        convert_key = getattr(self._codecs[0], direction)
        convert_value = getattr(self._codecs[1], direction)
        converted = []
        for key, value in pairs:
            converted_key = convert_at(" (a key)", convert_key, key)
            try:
                converted.append([converted_key, convert_value(value)])
            except TypeMismatch as mismatch:
                mismatch.place = f"[{key!r:.60}]{mismatch.place}"
                raise
        return converted


class TypedDictCodec(MappingCodec):
    def __init__(self, hint: TypeHint, codec_of: _CodecOf) -> None:
        super().__init__(hint, codec_of)
        self._name, self.tag = self.tag, "dict"

    @cached_property
    def _hints(self) -> dict[str, TypeHint]:
        return field_hints(self.hint)

    @cached_property
    def _required(self) -> set[str]:
        return self._hints.keys() - optional_keys(self.cls)

    def can_write(self, value: object) -> bool:
        return type(value) is dict

    def _convert(
        self, direction: _Direction, pairs: Iterable[tuple[str, object]]
    ) -> list[list[object]]:
        given = dict(pairs)
        if missing := sorted(self._required - given.keys()):
            raise TypeMismatch(f"is declared as {self._name}, but lacks {missing[0]!r}")
        if unknown := [key for key in given if key not in self._hints]:
            raise TypeMismatch(f"has {unknown[0]!r:.60}, which {self._name} does not declare")
        return [
            [
                key,
                convert_at(
                    f"[{key!r}]", getattr(self._codec_of(self._hints[key]), direction), value
                ),
            ]
            for key, value in given.items()
        ]


class VersionedCodec(ContainerCodec):
    """The codec of `Log` and `Table`.

    In a scratchpad, the `EntryStore` stores each entry separately. Anywhere else, a `Log` is
    written as a list and a `Table` as a dict.
    """

    def __init__(self, hint: TypeHint, codec_of: _CodecOf) -> None:
        super().__init__(hint, codec_of)
        self._base_class: Any = Log if issubclass(self.cls, Log) else Table
        self.tag = self._base_class.__name__
        for base in getattr(self.cls, "__orig_bases__", ()):  # As in `class Chat(Log[str])`.
            hint = base if get_origin(base) is self._base_class and not get_args(hint) else hint
        if self._base_class is Log:
            (self._entry_hint,) = _type_arguments(hint, 1)
            self._plain_codec = codec_of(GenericAlias(list, (self._entry_hint,)))
        else:
            self._entry_hint = GenericAlias(Pair, _type_arguments(hint, 2))
            self._plain_codec = codec_of(GenericAlias(dict, _type_arguments(hint, 2)))

    def can_read(self, other_tag: str) -> bool:
        return self._plain_codec.can_read(other_tag)

    def write(self, value: Any) -> Json:
        if self.can_write(value) and (entry_store := codec_context.get().entry_store) is not None:
            return entry_store.store_entries(value, self._entry_hint)
        return super().write(value)

    def to_json(self, value: Log[object] | Table[object, object]) -> Json:
        return self._plain_codec.to_json(self._plain_codec.cls(value._plain_items()))

    def from_json(self, data: Json) -> object:
        entry_store = codec_context.get().entry_store
        if entry_store is not None and isinstance(data, dict) and ENTRIES_KEY in data:
            return entry_store.original(data)
        items, value = self._plain_codec.from_json(data), object.__new__(self.cls)
        if isinstance(data, Entries):
            data.version = value._restore(items, data.positions)
        else:
            self._base_class.__init__(value, items)
        return value
