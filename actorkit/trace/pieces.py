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
    fast_dumps,
    is_larger,
)
from ..masking import is_secret_name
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
    """Encodes one value, which must not change meanwhile. `title` names the value in an error.

    It is also the codec's `EntryStore`, so the codec leaves a marker for each `Log` and `Table`.
    """

    def __init__(self, masks: Masks, title: str) -> None:
        self._masks, self._title = masks, title
        self._collections: list[tuple[Log[Any] | Table[Any, Any], TypeHint]] = []

    def pieces(self, field: str, value: object, hint: TypeHint) -> _Pieces:
        """Yield the text that encoding the whole value and masking it would give.

        An empty piece stands for a slice of work that has produced no text.
        """
        return self._text_of(field, self._encode(value, hint))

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

    def _text_of(self, field: str, data: Json) -> _Pieces:
        if type(data) is dict and ENTRIES_KEY in data:
            yield f'{{"{TAG}":"{data["of"]}","{TAGGED_VALUE}":'
            yield from self._text_of_collection(field, *self._collections[data[ENTRIES_KEY]])
            yield "}"
        elif type(data) is dict and not _is_one_piece(data):
            yield from _joined("{}", self._entries_of(field, data))
        elif type(data) is list and not is_pair_of_texts(data) and not _is_one_piece(data):
            yield from _joined("[]", self._items_of(field, data))
        else:
            yield self._masks.json_and_text(field, data)[1]

    def _text_of_collection(
        self, field: str, collection: Log[Any] | Table[Any, Any], entry_type: TypeHint
    ) -> _Pieces:
        entries: Iterable[Any] = collection._plain_items()
        if isinstance(collection, Log) and len(collection) == 2:  # This may be a header.
            pair = self._encode(list(entries), GenericAlias(list, (entry_type,)))
            yield from self._text_of(field, pair)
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
            if _is_one_piece(group) and not is_pair_of_texts(group):
                yield [self._masks.json_and_text(field, group)[1][1:-1]]
            else:
                yield from (self._text_of(field, item) for item in group)

    def _entries_of(self, field: str, data: dict[str, Json]) -> Iterator[Iterable[str]]:
        """Do the same for a dict. The rules for its keys are those of `Masks.json`."""
        is_tagged = TAG in data
        for group in map(dict, _groups(data.items(), _ITEMS_IN_A_GROUP)):
            if not is_tagged and _is_one_piece(group):
                yield [self._masks.json_and_text(field, group)[1][1:-1]]
                continue
            for key, item in group.items():
                name = fast_dumps(key if is_tagged else self._masks.text("", key))
                inner = field if is_secret_name(field) or key == TAGGED_VALUE else key
                pieces = [fast_dumps(item)] if key == TAG else self._text_of(inner, item)
                yield chain([f"{name}:"], pieces)


def _is_one_piece(data: Json) -> bool:
    text = fast_dumps(data)
    return len(text) <= _PIECE_SIZE and _MARKER not in text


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
