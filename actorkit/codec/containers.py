"""The codecs of sequences and mappings."""

from __future__ import annotations

import json
import math
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from functools import cached_property
from types import GenericAlias, NoneType
from typing import Any, get_args, get_origin

from ..values import Log, Table
from .context import ENTRIES_KEY, Entries, codec_context
from .type_codec import TAG, Json, TypeCodec, TypeMismatch, at, each, name_of_type, pack
from .type_hints import field_hints, optional_keys

SEQUENCES = (list, tuple, set, frozenset, deque)
MAPPINGS = (dict, OrderedDict, Counter)

CodecOf = Callable[[Any], TypeCodec]

# For each declared type, the types of the items that stand in JSON as they are.
_NEED_NO_CONVERSION: dict[Any, set[type]] = {
    int: {int},
    str: {str},
    float: {int, float},
    Any: {NoneType, bool, int, str, float},
}


class Pair(tuple[Any, Any]):
    """An entry of a scratchpad's `Table`. It is stored without a tag."""

    __slots__ = ()


def arguments(kind: Any, count: int) -> tuple[Any, ...]:
    return (*get_args(kind), *[Any] * count)[:count]


class _ContainerCodec(TypeCodec):
    def __init__(self, kind: Any, codec_of: CodecOf) -> None:
        super().__init__(kind)
        self._codec_of = codec_of


class SequenceCodec(_ContainerCodec):
    def __init__(self, kind: Any, codec_of: CodecOf) -> None:
        super().__init__(kind, codec_of)
        args = get_args(kind)
        self._fixed = args if self.cls in (tuple, Pair) and args and args[-1] is not ... else None
        (self._item,) = arguments(kind, 1)

    def accepts(self, tag: str) -> bool:
        return tag in ("list", "tuple", "set", "frozenset", "deque", "Log")

    def tagged(self, data: Json) -> Json:
        return data if self.cls is Pair else super().tagged(data)

    def to_json(self, value: Any) -> Json:
        if getattr(value, "maxlen", None) is not None:
            raise TypeMismatch(
                "is a deque with a maxlen, which would be lost: use a Log and trim it"
            )
        items = self._convert("write", value)
        if self.cls in (set, frozenset):  # So that equal sets are equal text in every process.
            items.sort(key=json.dumps)
        return items

    def from_json(self, data: Json) -> Any:
        if not isinstance(data, list):
            raise self.wrong_data(data)
        try:
            value = self.cls(self._convert("read", data))
        except TypeError:
            raise self.wrong_data(data) from None
        if len(value) < len(data):
            raise TypeMismatch(f"is declared as {name_of_type(self.kind)}, but has repeated items")
        return value

    def _convert(self, direction: str, items: Any) -> list[Any]:
        if self._fixed is None:
            if self._need_no_conversion(items):
                return list(items)
            return each(getattr(self._codec_of(self._item), direction), items)
        if len(items) != len(self._fixed):
            raise TypeMismatch(
                f"is declared as {name_of_type(self.kind)}, but has {len(items)} items"
            )
        kinds = iter(self._fixed)
        return each(lambda item: getattr(self._codec_of(next(kinds)), direction)(item), items)

    def _need_no_conversion(self, items: Any) -> bool:
        kinds = set(map(type, items))
        if not kinds <= _NEED_NO_CONVERSION.get(self._codec_of(self._item).kind, set()):
            return False
        return float not in kinds or (kinds == {float} and all(map(math.isfinite, items)))


class MappingCodec(_ContainerCodec):
    def accepts(self, tag: str) -> bool:
        return tag in ("dict", "OrderedDict", "Counter", "Table")

    def to_json(self, value: Any) -> Json:
        return pack(self._convert("write", value.items()))

    def from_json(self, data: Json) -> Any:
        if isinstance(data, dict) and TAG not in data:
            return self.cls(dict(self._convert("read", data.items())))
        if isinstance(data, list) and all(type(one) is list and len(one) == 2 for one in data):
            return self.cls(dict(self._convert("read", data)))
        raise self.wrong_data(data)

    @cached_property
    def _codecs(self) -> list[TypeCodec]:
        return [self._codec_of(kind) for kind in arguments(self.kind, 2)]

    def _convert(self, direction: str, pairs: Any) -> list[Any]:
        keys, values = getattr(self._codecs[0], direction), getattr(self._codecs[1], direction)
        done = []
        for key, value in pairs:
            converted = at(" (a key)", keys, key)
            try:
                done.append([converted, values(value)])
            except TypeMismatch as mismatch:
                mismatch.place = f"[{key!r:.60}]{mismatch.place}"
                raise
        return done


class TypedDictCodec(MappingCodec):
    def __init__(self, kind: Any, codec_of: CodecOf) -> None:
        super().__init__(kind, codec_of)
        self._name, self.tag = self.tag, "dict"

    @cached_property
    def _hints(self) -> dict[str, Any]:
        return field_hints(self.kind)

    @cached_property
    def _required(self) -> set[str]:
        return self._hints.keys() - optional_keys(self.cls)

    def holds(self, value: object) -> bool:
        return type(value) is dict

    def _convert(self, direction: str, pairs: Any) -> list[Any]:
        given = dict(pairs)
        if missing := sorted(self._required - given.keys()):
            raise TypeMismatch(f"is declared as {self._name}, but lacks {missing[0]!r}")
        if unknown := [key for key in given if key not in self._hints]:
            raise TypeMismatch(f"has {unknown[0]!r:.60}, which {self._name} does not declare")
        return [
            [key, at(f"[{key!r}]", getattr(self._codec_of(self._hints[key]), direction), value)]
            for key, value in given.items()
        ]


class VersionedCodec(_ContainerCodec):
    """Outside a scratchpad, a `Log` is written as a list and a `Table` as a dict."""

    def __init__(self, kind: Any, codec_of: CodecOf) -> None:
        super().__init__(kind, codec_of)
        self._generic: Any = Log if issubclass(self.cls, Log) else Table
        self.tag = self._generic.__name__
        for base in getattr(self.cls, "__orig_bases__", ()):  # As in `class Chat(Log[str])`.
            kind = base if get_origin(base) is self._generic and not get_args(kind) else kind
        if self._generic is Log:
            (self._entry,) = arguments(kind, 1)
            self._plain = codec_of(GenericAlias(list, (self._entry,)))
        else:
            self._entry = GenericAlias(Pair, arguments(kind, 2))
            self._plain = codec_of(GenericAlias(dict, arguments(kind, 2)))

    def accepts(self, tag: str) -> bool:
        return self._plain.accepts(tag)

    def write(self, value: Any) -> Json:
        if self.holds(value) and (entry_store := codec_context.get().entry_store) is not None:
            return entry_store.store_entries(value, self._entry)
        return super().write(value)

    def to_json(self, value: Any) -> Json:
        return self._plain.to_json(self._plain.cls(value._plain_items()))

    def from_json(self, data: Json) -> Any:
        entry_store = codec_context.get().entry_store
        if entry_store is not None and isinstance(data, dict) and ENTRIES_KEY in data:
            return entry_store.original(data)
        items, value = self._plain.from_json(data), object.__new__(self.cls)
        if isinstance(data, Entries):
            data.version = value._restore(items, data.places)
        else:
            self._generic.__init__(value, items)
        return value
