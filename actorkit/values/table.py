"""The `Table` container, a mapping with cheap checkpoints."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from itertools import chain
from operator import itemgetter
from typing import Self, TypeVar

from .draft import Draft
from .versions import KeyedVersion

K = TypeVar("K")
V = TypeVar("V")


class Table(Draft, MutableMapping[K, V]):
    """A mapping for scratchpads, whose checkpoint costs only the entries that the turn touched.

    It keeps the order of insertion, and its values may be changed in place.

    It has the methods of a `MutableMapping`. Reading a mutable value counts as touching it. A
    commit keeps a copy of each touched value, so in a later turn get the value from the table
    again.

    Args:
        items: The initial entries, as a mapping or as pairs of a key and a value.
    """

    __slots__ = ()

    _base: KeyedVersion

    def __init__(self, items: Mapping[K, V] | Iterable[tuple[K, V]] = ()) -> None:
        self._start_from(KeyedVersion())
        self.update(items)

    def __contains__(self, key: object) -> bool:
        return self._peek(key) is not None

    def __getitem__(self, key: K) -> V:
        value: V = self._read(key)
        return value

    def __setitem__(self, key: K, value: V) -> None:
        touched = self._touched
        if (entry := self._peek(key)) is not None:
            touched[key] = (entry[0], value)
            return
        touched.pop(key, None)  # A key that was deleted and is set again goes to the end.
        touched[key] = (self._next_position, value)
        self._next_position += 1
        self._size += 1

    def __delitem__(self, key: K) -> None:
        if key not in self:
            raise KeyError(key)
        self._delete(key)

    def __iter__(self) -> Iterator[K]:
        size = self._size
        for key, _ in self._plain_items():
            yield key
            if self._size != size:
                raise RuntimeError("the Table changed size during iteration")

    def __repr__(self) -> str:
        return f"Table({dict(self._plain_items())!r})"

    def __reduce__(self) -> tuple[type[Self], tuple[list[tuple[K, V]]]]:
        return type(self), (list(self.items()),)

    def popitem(self) -> tuple[K, V]:
        """Remove the newest entry, as a dict does.

        Returns:
            The entry's key and value.

        Raises:
            KeyError: The table is empty.
        """
        touched, first_new = self._touched, self._base.next_position
        new = (key for key, entry in reversed(touched.items()) if entry and entry[0] >= first_new)
        old = (key for key in self._base.reversed_keys() if key in self)
        for key in chain(new, old):
            return key, self.pop(key)
        raise KeyError("the Table is empty")

    def clear(self) -> None:
        """Remove all entries."""
        self._start_from(KeyedVersion())

    def _plain_items(self) -> Iterator[tuple[K, V]]:
        if not self._base.next_position:  # Nothing has been frozen yet.
            values = map(itemgetter(1), filter(None, self._touched.values()))
            return zip(self._touched, values, strict=True)
        return self._merged_items() if self._touched else self._base.values()

    def _merged_items(self) -> Iterator[tuple[K, V]]:
        touched, first_new = self._touched, self._base.next_position
        for key, value in self._base.values():
            if key not in touched:
                yield key, value
            elif (entry := touched[key]) is not None and entry[0] < first_new:
                yield key, entry[1]
        for key in list(touched):  # Reading an old entry adds it to `touched`.
            if (entry := touched.get(key)) is not None and entry[0] >= first_new:
                yield key, entry[1]

    def _load(self, position: int, item: tuple[K, V]) -> None:
        self._next_position = position
        Table.__setitem__(self, *item)
