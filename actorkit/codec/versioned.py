"""The codec of `Log` and `Table`."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property, partial
from types import GenericAlias
from typing import Any, get_args, get_origin

from ..values import ATOMS, Log, Table
from .containers import CodecOf, ContainerCodec, Pair, type_arguments
from .context import (
    CONTAINER_COST,
    ENTRIES_KEY,
    CodecContext,
    Entries,
    Unparsed,
    codec_context,
    parsed,
)
from .mismatch import TypeMismatch, convert_at
from .sizes import check_size_of_entries
from .slices import SLICE_SIZE, Postponed, Slices, in_slices
from .type_codec import TAG, Json, TypeCodec
from .type_hints import TypeHint

_CHARACTERS_OF_AN_ENTRY = 1000

_Collection = Log[Any] | Table[Any, Any]


class VersionedCodec(ContainerCodec):
    """In a scratchpad, the `EntryStore` stores each entry separately.

    Anywhere else, a `Log` is written as a list and a `Table` as a dict.
    """

    def __init__(self, hint: TypeHint, codec_of: CodecOf) -> None:
        super().__init__(hint, codec_of)
        self._base_class: Any = Log if issubclass(self.cls, Log) else Table
        self.tag = self._base_class.__name__
        for base in getattr(self.cls, "__orig_bases__", ()):  # As in `class Chat(Log[str])`.
            hint = base if get_origin(base) is self._base_class and not get_args(hint) else hint
        if self._base_class is Log:
            self._hints = (self._entry_hint,) = type_arguments(hint, 1)
            self._plain_codec = codec_of(GenericAlias(list, self._hints))
        else:
            self._hints = type_arguments(hint, 2)
            self._entry_hint = GenericAlias(Pair, self._hints)
            self._plain_codec = codec_of(GenericAlias(dict, self._hints))

    @cached_property
    def _codecs(self) -> list[TypeCodec]:
        """The codec of a table's keys, if this is a table, and the codec of the values."""
        return list(map(self._codec_of, self._hints))

    def can_read(self, other_tag: str) -> bool:
        return self._plain_codec.can_read(other_tag)

    def write(self, value: Any) -> Json:
        if type(value) is not self.cls or (entry_store := codec_context.get().entry_store) is None:
            return super().write(value)
        # The store copies the touched entries, which would take long for an oversized one.
        touched = value._touched.values()
        if touched and (mutable := [it[1] for it in touched if it and type(it[1]) not in ATOMS]):
            check_size_of_entries(mutable)
        return entry_store.store_entries(value, self._entry_hint)

    def to_json(self, value: _Collection) -> Json:
        if len(value) > CONTAINER_COST:
            codec_context.get().measure()  # Do this before the items are listed.
        return self._plain_codec.to_json(self._plain_codec.cls(value._plain_items()))

    def from_json(self, data: Json) -> object:
        context = codec_context.get()
        if context.entry_store is not None and isinstance(data, dict) and ENTRIES_KEY in data:
            return context.entry_store.original(data)
        is_an_object = self._base_class is Table and isinstance(data, dict) and TAG not in data
        if not (is_an_object or isinstance(data, list)):
            raise self._plain_codec.wrong_data(data)
        if context.built is not None:
            if isinstance(built := context.built.get((id(data), self)), TypeMismatch):
                raise TypeMismatch(str(built), built.place) from built.__cause__
            if built is not None:
                return built
            if len(data) > SLICE_SIZE or _weight(data, slice(None)) > SLICE_SIZE:
                raise Postponed((id(data), self), self._build_in_slices(data, context))
            if isinstance(data, Entries):  # Each attempt must see the same parts, by their ids.
                data.parse_all()
        collection, read_before = self._new(), context.entries_read
        for index, position, item in _numbered(data):
            collection._load(position, self._read_item(index, item, data))
            context.entries_read += 1
            if context.built is not None and context.entries_read - read_before > SLICE_SIZE:
                # The entries are few, but they hold collections themselves.
                raise Postponed((id(data), self), self._build_in_slices(data, context))
        return _finish(collection, data)

    def _build_in_slices(self, data: Json, context: CodecContext) -> Slices[object]:
        collection, outer = self._new(), context.built
        try:
            for index, position, item in _numbered(data):
                context.built = {}
                read_item = partial(self._read_item, index, item, data)
                collection._load(position, (yield from in_slices(context, read_item)))
                context.entries_read += 1 + _weight(data, slice(index, index + 1))
                if context.entries_read >= SLICE_SIZE:
                    collection._freeze(copy=False)
                    context.entries_read = 0
                    yield
        finally:
            context.built = outer
        return _finish(collection, data)

    def _new(self) -> _Collection:
        collection: _Collection = object.__new__(self.cls)
        self._base_class.__init__(collection)
        return collection

    def _read_item(self, index: int, item: Json, data: Json) -> Any:
        key: object = index
        if self._base_class is Table:
            if type(item) not in (list, tuple) or len(item) != 2:
                raise self._plain_codec.wrong_data(data)
            key, item = item
            decoded_key = convert_at(" (a key)", self._codecs[0].read, key)
        try:
            value = self._codecs[-1].read(item)
        except TypeMismatch as mismatch:
            mismatch.place = f"[{key!r:.60}]{mismatch.place}"
            raise
        return (decoded_key, value) if self._base_class is Table else value


def _numbered(data: Json) -> Iterator[tuple[int, int, Json]]:
    """Return the index, the position and the JSON of each item."""
    indexes = range(len(data))
    positions = data.positions if isinstance(data, Entries) else indexes
    items = data.items() if isinstance(data, dict) else map(parsed, data)
    return zip(indexes, positions, items, strict=True)


def _weight(data: Json, part: slice) -> int:
    """Return how many small entries take as long to decode as the unparsed text in this part."""
    items = data[part] if isinstance(data, Entries) else ()
    return sum(len(item) for item in items if type(item) is Unparsed) // _CHARACTERS_OF_AN_ENTRY


def _finish(collection: _Collection, data: Json) -> _Collection:
    version = collection._freeze(copy=False)
    if isinstance(data, Entries):
        data.version = version
    return collection
