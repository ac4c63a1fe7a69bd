"""The codecs of sequences and mappings."""

from __future__ import annotations

import json
import math
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property
from operator import length_hint
from pathlib import Path
from types import NoneType
from typing import Any, Literal, get_args

from ..base import explicit_name
from ..values import CONVERSION_COST, Address, Log, Table, count_atoms, count_work, paced
from .context import CONTAINER_COST, CodecContext, Entries, codec_context
from .mismatch import TypeMismatch, convert_at, convert_each
from .scalars import TEXT_FORMATS
from .type_codec import (
    TAG,
    Json,
    TypeCodec,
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

CodecOf = Callable[[Any], TypeCodec]
# The name of the method of `TypeCodec` that converts each item.
_Direction = Literal["write", "read"]

_MANY_ATOMS = 100
_ONLY_STR, _ONLY_FLOAT = frozenset({str}), frozenset({float})


class Pair(tuple[object, object]):
    """The key and the value of one entry of a scratchpad's `Table`. It is stored without a tag."""

    __slots__ = ()


def type_arguments(hint: TypeHint, count: int) -> tuple[TypeHint, ...]:
    return (*get_args(hint), *[Any] * count)[:count]


def _are_json(items: Collection[Any], codec: TypeCodec, context: CodecContext) -> bool:
    """Whether the codec would leave every item unchanged. This makes no call for each item."""
    if len(items) > _MANY_ATOMS:
        count_atoms(len(items))
    types = set(map(type, items))
    if not types <= codec.unchanged_types:
        return (
            types == _ONLY_FLOAT and codec.hint in (float, Any) and all(map(math.isfinite, items))
        )
    if str in types:
        context.allowance -= sum(map(len if len(types) == 1 else length_hint, items))
    return True


def _sort_key(item: Json) -> str:
    count_work(CONVERSION_COST)
    return json.dumps(item)


class ContainerCodec(TypeCodec):
    """A codec of values that have parts. `codec_of` is passed in to avoid an import cycle."""

    def __init__(self, hint: TypeHint, codec_of: CodecOf) -> None:
        super().__init__(hint)
        self._codec_of = codec_of


class SequenceCodec(ContainerCodec):
    def __init__(self, hint: TypeHint, codec_of: CodecOf) -> None:
        super().__init__(hint, codec_of)
        args = get_args(hint)
        # A tuple of fixed length declares a type for each position.
        self._position_hints = (
            args if self.cls in (tuple, Pair) and args and args[-1] is not ... else None
        )
        (self._item_hint,) = type_arguments(hint, 1)

    def can_read(self, other_tag: str) -> bool:
        return other_tag in ("list", "tuple", "set", "frozenset", "deque", "Log")

    @cached_property
    def _item_codec(self) -> TypeCodec:
        return self._codec_of(self._item_hint)

    @cached_property
    def _position_codecs(self) -> list[TypeCodec]:
        return list(map(self._codec_of, self._position_hints or ()))

    def write(self, value: Any) -> Json:
        if type(value) is not self.cls:
            raise self.wrong_value(value)
        items = self.to_json(value)
        return items if self.cls is list or self.cls is Pair else self.tagged(items)

    def to_json(self, value: Collection[object]) -> Json:
        if type(value) is deque and value.maxlen is not None:
            raise TypeMismatch(
                "is a deque with a maxlen, which would be lost: use a Log and trim it"
            )
        context = codec_context.get()
        context.spend(CONTAINER_COST + len(value))
        if self._position_hints is not None:
            items = self._convert_by_position("write", value)
        elif _are_json(value, self._item_codec, context):
            items = list(value)
        else:
            items = convert_each(self._item_codec.write, value)
        if self.cls is set or self.cls is frozenset:
            context.spend(0)  # Sorting writes the text, so long strings must be measured first.
            items.sort(key=_sort_key)  # Equal sets must give the same text in every process.
        return items

    def read(self, data: Json) -> object:
        is_as_written = type(data) is list and (self.cls is list or self.cls is Pair)
        return self.from_json(data) if is_as_written else super().read(data)

    def from_json(self, data: Json) -> Collection[object]:
        if not isinstance(data, list):
            raise self.wrong_data(data)
        if isinstance(data, Entries):
            data.parse_all()
        try:
            value: Collection[object] = self.cls(self._read_items(data))
        except TypeError:
            raise self.wrong_data(data) from None
        if len(value) < len(data):
            raise self.mismatch("but has repeated items")
        return value

    def _read_items(self, items: list[Json]) -> list[object]:
        if self._position_hints is not None:
            return self._convert_by_position("read", items)
        if self._item_codec.unchanged_types.issuperset(map(type, items)):
            return items
        return convert_each(self._item_codec.read, items)

    def _convert_by_position(
        self, direction: _Direction, items: Collection[object]
    ) -> list[object]:
        if len(items) != len(self._position_codecs):
            raise self.mismatch(f"but has {len(items)} items")
        converted: list[object] = []
        try:
            for codec, item in zip(self._position_codecs, items, strict=True):
                converted.append(getattr(codec, direction)(item))
        except TypeMismatch as mismatch:
            mismatch.place = f"[{len(converted)}]{mismatch.place}"
            raise
        return converted


class MappingCodec(ContainerCodec):
    def can_read(self, other_tag: str) -> bool:
        return other_tag in ("dict", "OrderedDict", "Counter", "Table")

    def to_json(self, value: Mapping[Any, object]) -> Json:
        context = codec_context.get()
        context.spend(CONTAINER_COST + len(value))
        key_codec, value_codec = self._codecs
        if not (
            str in key_codec.unchanged_types
            and _ONLY_STR.issuperset(map(type, value))
            and "$" not in (keys := "".join(value))
        ):
            return pack_pairs(self._convert("write", value.items()))
        context.allowance -= len(keys)
        data = dict(value)
        if not _are_json(value.values(), value_codec, context):
            try:
                for key, item in paced(value.items(), CONVERSION_COST):
                    data[key] = value_codec.write(item)
            except TypeMismatch as mismatch:
                mismatch.place = f"[{key!r:.60}]{mismatch.place}"
                raise
        return data

    def from_json(self, data: Json) -> object:
        if isinstance(data, dict) and TAG not in data:
            return self.cls(dict(paced(self._convert("read", data.items()))))
        if isinstance(data, Entries):
            data.parse_all()
        if isinstance(data, list) and all(
            type(pair) is list and len(pair) == 2 for pair in paced(data)
        ):
            return self.cls(dict(paced(self._convert("read", data))))
        raise self.wrong_data(data)

    @cached_property
    def _codecs(self) -> list[TypeCodec]:
        return [self._codec_of(hint) for hint in type_arguments(self.hint, 2)]

    def _convert(self, direction: _Direction, pairs: Iterable[Any]) -> list[Any]:
        convert_key = getattr(self._codecs[0], direction)
        convert_value = getattr(self._codecs[1], direction)
        converted = []
        for key, value in paced(pairs, CONVERSION_COST):
            converted_key = convert_at(" (a key)", convert_key, key)
            try:
                converted.append([converted_key, convert_value(value)])
            except TypeMismatch as mismatch:
                mismatch.place = f"[{key!r:.60}]{mismatch.place}"
                raise
        return converted


class TypedDictCodec(MappingCodec):
    def __init__(self, hint: TypeHint, codec_of: CodecOf) -> None:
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

    def to_json(self, value: Mapping[Any, object]) -> Json:
        codec_context.get().spend(CONTAINER_COST)
        return pack_pairs(self._convert("write", value.items()))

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
