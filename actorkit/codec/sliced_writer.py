"""Encodes a value with large `Log`s and `Table`s in slices, so that the event loop can run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..values import Log, Table, Versioned
from .containers import Pair
from .context import ENTRIES_KEY, EntryStore
from .slices import SLICE_SIZE, Slices
from .traversal import MAX_JSON_BYTES, too_large
from .type_codec import TAG, TAGGED_VALUE, Json, pack_pairs
from .type_hints import TypeHint

_CHARACTERS_FOR_AN_ENTRY = 200
_CHARACTERS_IN_A_SLICE = SLICE_SIZE * _CHARACTERS_FOR_AN_ENTRY


class SlicedWriter:
    """Writes each collection as a marker first, and then replaces the marker's content."""

    def __init__(self, write: Callable[[object, object, EntryStore], tuple[Json, str]]) -> None:
        self._write = write
        self._size = self._in_this_slice = 0

    def write(self, value: object, hint: TypeHint) -> Slices[Json]:
        data, text = self._write(value, hint, markers := _Markers())
        self._size += len(text)
        if self._size > MAX_JSON_BYTES:
            raise too_large()
        self._in_this_slice += len(text) + _CHARACTERS_FOR_AN_ENTRY
        for marker, collection, entry_type in markers.found:
            tag, items = marker["of"], (yield from self._write_entries(collection, entry_type))
            marker.clear()
            marker.update({TAG: tag, TAGGED_VALUE: items})
        return data

    def _write_entries(
        self, collection: Log[Any] | Table[Any, Any], entry_type: TypeHint
    ) -> Slices[Json]:
        is_table, items = isinstance(collection, Table), []
        for item in collection._plain_items():
            items.append((yield from self.write(Pair(item) if is_table else item, entry_type)))
            if self._in_this_slice >= _CHARACTERS_IN_A_SLICE:
                self._in_this_slice = 0
                yield
        return pack_pairs(items) if is_table else items


class _Markers:
    """An `EntryStore` that only notes the collections of one value."""

    def __init__(self) -> None:
        self.found: list[tuple[dict[str, Any], Log[Any] | Table[Any, Any], TypeHint]] = []

    def store_entries(
        self, collection: Log[object] | Table[object, object], entry_type: TypeHint
    ) -> dict[str, Any]:
        tag = "Table" if isinstance(collection, Table) else "Log"
        marker = {ENTRIES_KEY: len(self.found), "of": tag}
        self.found.append((marker, collection, entry_type))
        return marker

    def original(self, marker: dict[str, Any]) -> Versioned:
        index: int = marker[ENTRIES_KEY]
        return self.found[index][1]
