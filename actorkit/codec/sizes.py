"""Finds out quickly whether a value is too large or too deep to store, without encoding it.

Encoding takes a Python call for each container, so it would need seconds to find that millions of
parts are too many. This module measures thousands of parts of one type with each built-in call.
"""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from datetime import date, datetime, time
from itertools import chain, islice
from operator import attrgetter, itemgetter
from types import NoneType
from typing import Any
from uuid import UUID

from ..base import explicit_name
from ..values import ATOMS, CONVERSION_COST, Log, Table, Versioned, count_work, is_model, paced
from .json_text import fast_dumps
from .mismatch import TypeMismatch
from .traversal import MAX_DEPTH, MAX_JSON_BYTES, fields_of_class, minimum_size, too_deep, too_large

_SMALL = 2000
_BATCH_SIZE = 4096
_SAMPLE_SIZE = 128
_LONG_TEXT = 2**20
_NUMBERS = frozenset({NoneType, bool, int, float})
_SHORTEST_TEXT: dict[type, int] = {datetime: 19, date: 10, time: 8, UUID: 36}
_WRAPPER = len('{"$type":"","$value":}')
_RECORD_TAG = len('{"$type":""}')
_FIELD = len(',"":')


def check_size(value: object, *, skip_versioned: bool = False) -> None:
    """Raise `TypeMismatch` if the value is nested too deeply, or is surely too large as JSON."""
    is_small = minimum_size(value, _SMALL, _is_versioned if skip_versioned else None) <= _SMALL
    if not is_small and _is_too_large([value], skip_versioned):
        raise too_large()


def check_size_of_scratchpad(scratchpad: object) -> None:
    """Do `check_size` for a scratchpad, and for each touched entry of its `Log`s and `Table`s."""
    values = [scratchpad]
    for level in range(MAX_DEPTH):  # Entries may hold further collections.
        measurer = _Measurer(skip_versioned=True, has_tags=True)
        try:
            # No single value can be too large unless their sum is.
            if measurer.size_of(values, 0, MAX_JSON_BYTES) > MAX_JSON_BYTES:
                if len(values) == 1:
                    raise too_large()
                for value in paced(values, CONVERSION_COST):
                    check_size(value, skip_versioned=True)
        except TypeMismatch as mismatch:
            mismatch.place = " has an entry in a Log or Table that" if level else ""
            raise
        touched = (list(each._touched.values()) for each in paced(measurer.skipped.values()))
        entries = paced(chain.from_iterable(touched))
        if not (values := [it[1] for it in entries if it and type(it[1]) not in ATOMS]):
            return


def _is_too_large(values: list[object], skip_versioned: bool) -> bool:
    measurer = _Measurer(skip_versioned, has_tags=True)
    return measurer.size_of(values, 0, MAX_JSON_BYTES) > MAX_JSON_BYTES


def _is_versioned(cls: type) -> bool:
    return issubclass(cls, Versioned)


class _Measurer:
    """Computes a close lower bound of the size as JSON. Each method stops when it passes `room`."""

    def __init__(self, skip_versioned: bool, has_tags: bool) -> None:
        self._skip_versioned, self._has_tags = skip_versioned, has_tags
        self.skipped: dict[int, Log[object] | Table[object, object]] = {}
        """The collections whose entries were not measured, by their ids."""
        self._shared: dict[int, tuple[int, object]] = {}
        """The size of each shared part by its id, with the part, so that the id is not reused."""

    def size_of(self, parts: Iterable[object], depth: int, room: int) -> int:
        size, parts = 0, iter(parts)
        while size <= room and (batch := list(islice(parts, _BATCH_SIZE))):
            for cls, group in _by_type(batch):
                size += self._size_of_group(cls, group, depth, room - size)
            count_work(CONVERSION_COST + len(batch) // 4)
        return size

    def _size_of_group(self, cls: type, group: list[Any], depth: int, room: int) -> int:
        if cls is str and (length := sum(map(len, group))) > _LONG_TEXT:
            return length
        if cls is str or cls in _NUMBERS:
            try:
                return len(fast_dumps(group)) - len(group) - 1
            except ValueError:  # An int has too many digits, which the encoder will report.
                return 0
        if self._skip_versioned and issubclass(cls, Versioned):
            self.skipped.update(zip(map(id, group), group, strict=True))
            return 0
        if depth >= MAX_DEPTH:
            raise too_deep()
        sample = group[:_SAMPLE_SIZE]
        if len(set(map(id, sample))) == len(sample):
            return self._size_of_distinct(cls, group, depth + 1, room)
        return self._size_with_repeats(cls, group, depth + 1, room)

    def _size_with_repeats(self, cls: type, group: list[Any], depth: int, room: int) -> int:
        """Measure a shared part only once, so that a "billion laughs" structure is cheap."""
        parts, counts = dict(zip(map(id, group), group, strict=True)), Counter(map(id, group))
        size = 0
        if len(parts) <= _SAMPLE_SIZE:
            for key, part in parts.items():
                if key not in self._shared and size <= room:
                    self._shared[key] = (
                        self._size_of_distinct(cls, [part], depth, room - size),
                        part,
                    )
                size += counts[key] * self._shared.get(key, (0,))[0]
            return size
        by_count = defaultdict(list)
        for key, part in parts.items():
            by_count[counts[key]].append(part)
        for count, distinct in by_count.items():
            size += count * self._size_of_distinct(cls, distinct, depth, (room - size) // count)
        return size

    def _size_of_distinct(self, cls: type, group: list[Any], depth: int, room: int) -> int:
        if (names := fields_of_class(cls)) is not None:
            return self._size_of_records(cls, names, group, depth, room)
        size = 0 if cls in (list, dict) else len(group) * self._size_of_tag(cls, _WRAPPER)
        if issubclass(cls, bytes | bytearray):
            return size + sum(map(len, group)) * (4 if self._has_tags else 3) // 3
        if not issubclass(cls, list | tuple | set | frozenset | deque | dict | Log | Table):
            return size + len(group) * _SHORTEST_TEXT.get(cls, 1)
        count = sum(map(len, group))
        size += len(group) + count  # Brackets and commas.
        if size + count > room:
            return size + count
        if issubclass(cls, Log | Table):
            group = [each._plain_items() for each in group]
        parts: Iterable[Any] = chain.from_iterable(group)
        if issubclass(cls, dict | Table):
            size += count  # Colons.
            if cls is dict and (columns := _columns_of(group, count)):
                size += len(group) * self.size_of(group[0], depth, room)
                return size + self._size_of_columns(columns, depth, room - size)
            if issubclass(cls, Table):
                parts = chain.from_iterable(parts)
            else:
                parts = chain(parts, chain.from_iterable(map(dict.values, group)))
        return size + self.size_of(parts, depth, room - size)

    def _size_of_records(
        self, cls: type, names: list[str], group: list[Any], depth: int, room: int
    ) -> int:
        own_size = self._size_of_tag(cls, _RECORD_TAG) + sum(len(name) + _FIELD for name in names)
        size = len(group) * own_size
        try:
            columns = [list(map(attrgetter(name), group)) for name in names]
        except AttributeError:  # The encoder will report the field that has no value.
            columns = [[getattr(each, name, 0) for each in group] for name in names]
        # pydantic writes the parts of a model itself, without type tags.
        is_untagged = self._has_tags and is_model(cls)
        measurer = _Measurer(self._skip_versioned, has_tags=False) if is_untagged else self
        return size + measurer._size_of_columns(columns, depth, room - size)

    def _size_of_columns(self, columns: list[list[object]], depth: int, room: int) -> int:
        """A column usually has one type, so it needs no sorting. Short columns are joined."""
        if columns and len(columns[0]) < _SAMPLE_SIZE:
            return self.size_of(chain.from_iterable(columns), depth, room)
        size = 0
        for column in columns:
            size += self.size_of(column, depth, room - size)
        return size

    def _size_of_tag(self, cls: type, punctuation: int) -> int:
        if not self._has_tags:
            return 0
        # A subclass of `Log` or `Path` has the tag of its base, and no tag is shorter than "Log".
        has_own_name = cls in (tuple, frozenset, deque, *_SHORTEST_TEXT) or fields_of_class(cls)
        return punctuation + (len(explicit_name(cls) or cls.__name__) if has_own_name else 1)


def _by_type(batch: list[object]) -> Iterator[tuple[type, list[Any]]]:
    types = set(map(type, batch))
    if len(types) == 1 or types <= _NUMBERS:
        yield types.pop(), batch
        return
    groups: defaultdict[type, list[object]] = defaultdict(list)
    for part in batch:
        groups[type(part)].append(part)
    yield from groups.items()


def _columns_of(dicts: Sequence[dict[object, object]], count: int) -> list[list[object]] | None:
    """Return the values of each key, if the dicts are many and all have the same keys."""
    keys = dicts[0]
    if len(dicts) < _SAMPLE_SIZE or count != len(keys) * len(dicts):
        return None
    if not all(type(key) is str for key in keys):
        return None
    try:
        return [list(map(itemgetter(key), dicts)) for key in keys]
    except KeyError:
        return None
