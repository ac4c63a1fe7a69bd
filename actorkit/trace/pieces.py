"""Turns a large value into masked JSON text, in pieces that each take little work.

The entries of a `Log` or `Table` are encoded a few at a time, and only their text is kept. Keeping
them as JSON data would set off full garbage collections, which block the event loop too.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from types import GenericAlias
from typing import Any, TypeVar

from ..codec import (
    ENTRIES_KEY,
    TAG,
    TAGGED_VALUE,
    Json,
    Pair,
    TypeHint,
    TypeMismatch,
    cannot_store_error,
    dumps_in_pieces,
    fast_dumps,
    is_larger,
)
from ..values import Log, Table, Versioned
from .masks import Masks, is_pair_of_texts
from .values import CODEC

T = TypeVar("T")

_PIECE_SIZE = 20_000
_ITEMS_IN_A_GROUP = 100
_KEYS_IN_A_GROUP = 5000
_MARKER = f'"{ENTRIES_KEY}":'

_Pieces = Iterator[str]


class PiecewiseEncoder:
    """Encodes and masks one value, which must not change meanwhile.

    It is also the codec's `EntryStore`, so the codec leaves a marker for each `Log` and `Table`.
    """

    def __init__(self, masks: Masks) -> None:
        self._masks, self._title = masks, ""
        self._collections: list[tuple[Log[Any] | Table[Any, Any], TypeHint]] = []

    def encode(self, value: object, hint: TypeHint, title: str) -> Json:
        """Return the value as JSON data with markers. `title` names the value in an error."""
        self._title = title
        return self._encode(value, hint)

    def pieces(self, field: str, data: Json) -> _Pieces:
        """Yield the text that masking the whole data would give, with the markers filled in.

        An empty piece stands for a slice of work that has produced no text.
        """
        if type(data) is dict and self._collections and ENTRIES_KEY in data:
            yield f'{{"{TAG}":"{data["of"]}","{TAGGED_VALUE}":'
            yield from self._text_of_collection(field, *self._collections[data[ENTRIES_KEY]])
            yield "}"
        elif type(data) not in (dict, list) or (type(data) is list and is_pair_of_texts(data)):
            yield self._masks.json_and_text(field, data, fast_dumps(data))[1]
        elif len(data) <= _ITEMS_IN_A_GROUP and (piece := self._as_one_piece(field, data)):
            yield piece
        elif type(data) is dict:
            yield from _joined("{}", self._entries_of(field, data))
        else:
            yield from _joined("[]", self._items_of(field, data))

    def store_entries(
        self, collection: Log[object] | Table[object, object], entry_type: TypeHint
    ) -> dict[str, Any]:
        self._collections.append((collection, entry_type))
        tag = "Table" if isinstance(collection, Table) else "Log"
        return {ENTRIES_KEY: len(self._collections) - 1, "of": tag}

    def original(self, marker: dict[str, Any]) -> Versioned:
        index: int = marker[ENTRIES_KEY]
        return self._collections[index][0]

    def _encode(self, value: object, hint: TypeHint) -> Json:
        try:
            return CODEC.write(value, hint, self)[0]
        except TypeMismatch as mismatch:
            raise cannot_store_error(self._title, mismatch) from None

    def _as_one_piece(self, field: str, data: Json) -> str | None:
        """Return the masked text, or None if the data is too large or contains a marker."""
        # A few parts may be very large, as the fields of a scratchpad are.
        text = dumps_in_pieces(data) if len(data) < _ITEMS_IN_A_GROUP else fast_dumps(data)
        if len(text) > _PIECE_SIZE or _MARKER in text:
            return None
        return self._masks.json_and_text(field, data, text)[1]

    def _text_of_collection(
        self, field: str, collection: Log[Any] | Table[Any, Any], entry_type: TypeHint
    ) -> _Pieces:
        entries: Iterable[Any] = collection._plain_items()
        if isinstance(collection, Log) and len(collection) == 2:  # This may be a header.
            pair = self._encode(list(entries), GenericAlias(list, (entry_type,)))
            yield from self.pieces(field, pair)
            return
        # As in the codec, a table is a JSON object if its keys allow that, and otherwise a list.
        is_object = is_table = isinstance(collection, Table)
        for keys in _groups(collection, _KEYS_IN_A_GROUP) if is_table else ():
            if not (is_object := all(type(it) is str and it[:1] != "$" for it in keys)):
                break
            if len(keys) == _KEYS_IN_A_GROUP:
                yield ""
        groups = self._encoded_groups(map(Pair, entries) if is_table else entries, entry_type)
        parts = (
            self._entries_of(field, dict(group)) if is_object else self._items_of(field, group)
            for group in groups
        )
        yield from _joined("{}" if is_object else "[]", chain.from_iterable(parts))

    def _encoded_groups(self, entries: Iterable[object], entry_type: TypeHint) -> Iterator[Json]:
        hint = GenericAlias(list, (entry_type,))
        for group in _groups(entries, _ITEMS_IN_A_GROUP):
            for part in _groups(group, 1) if is_larger(group, _PIECE_SIZE) else [group]:
                yield self._encode(part, hint)

    def _items_of(self, field: str, items: list[Json]) -> Iterator[Iterable[str]]:
        """Yield the pieces of each item, or of several small items together."""
        for group in _groups(items, _ITEMS_IN_A_GROUP):
            # On their own, two texts would be masked as a header's name and its value.
            if not is_pair_of_texts(group) and (piece := self._as_one_piece(field, group)):
                yield [piece[1:-1]]
            else:
                yield from (self.pieces(field, item) for item in group)

    def _entries_of(self, field: str, data: dict[str, Json]) -> Iterator[Iterable[str]]:
        """Yield the pieces of each key with its item, or of several small entries together."""
        is_tagged = TAG in data
        for group in _groups(data.items(), _ITEMS_IN_A_GROUP):
            if not is_tagged and (piece := self._as_one_piece(field, dict(group))):
                yield [piece[1:-1]]
                continue
            for key, inner, item in self._masks.entries(field, group, is_tagged=is_tagged):
                pieces = [fast_dumps(item)] if inner is None else self.pieces(inner, item)
                yield chain([f"{fast_dumps(key)}:"], pieces)


def _groups(items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    while group := list(islice(remaining, size)):
        yield group


def _joined(brackets: str, parts: Iterable[Iterable[str]]) -> _Pieces:
    yield brackets[0]
    for count, pieces in enumerate(parts):
        if count:
            yield ","
        yield from pieces
    yield brackets[1]
