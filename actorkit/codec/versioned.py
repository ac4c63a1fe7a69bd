"""The codec of `Log` and `Table`."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from types import GenericAlias
from typing import Any, get_args, get_origin

from ..values import CONVERSION_COST, Log, Table, paced
from .containers import CodecOf, ContainerCodec, Pair, type_arguments
from .context import CONTAINER_COST, ENTRIES_KEY, Entries, codec_context, parsed
from .mismatch import TypeMismatch, convert_at
from .type_codec import TAG, Json, TypeCodec
from .type_hints import TypeHint

_FREEZE_EVERY = 250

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
        collection: _Collection = object.__new__(self.cls)
        self._base_class.__init__(collection)
        for index, position, item in paced(_numbered(data), CONVERSION_COST):
            collection._load(position, self._read_item(index, item, data))
            if (index + 1) % _FREEZE_EVERY == 0:  # A frozen entry takes much less memory.
                collection._freeze(copy=None)
        version = collection._freeze(copy=None)
        if isinstance(data, Entries):
            data.version = version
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
