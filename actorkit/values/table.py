"""The `Table` container, a mapping with cheap checkpoints."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from itertools import chain
from typing import Self, TypeVar

from .copying import Copier, Versioned
from .versions import Draft, Version

K = TypeVar("K")
V = TypeVar("V")


class Table(Versioned, MutableMapping[K, V]):
    """A mapping for scratchpads, whose checkpoint costs only the entries that the turn touched.

    It keeps the order of insertion, and its values may be changed in place.

    Args:
        items: The initial entries, as a mapping or as pairs of a key and a value.
    """

    __slots__ = ("_draft", "_size", "_next_position", "_first_new_position")

    def __init__(self, items: Mapping[K, V] | Iterable[tuple[K, V]] = ()) -> None:
        self._draft: Draft[K, V] = Draft()
        # Keys from `_first_new_position` onwards were inserted after the last checkpoint.
        self._size = self._next_position = self._first_new_position = 0
        self.update(items)

    def __len__(self) -> int:
        return self._size

    def __contains__(self, key: object) -> bool:
        return self._draft.peek(key) is not None

    def __getitem__(self, key: K) -> V:
        return self._draft.read(key)

    def __setitem__(self, key: K, value: V) -> None:
        touched = self._draft.touched
        if (entry := self._draft.peek(key)) is not None:
            touched[key] = (entry[0], value)
            return
        touched.pop(key, None)  # A key that was deleted and is set again goes to the end.
        touched[key] = (self._next_position, value)
        self._next_position += 1
        self._size += 1

    def __delitem__(self, key: K) -> None:
        if key not in self:
            raise KeyError(key)
        self._draft.delete(key)
        self._size -= 1

    def __iter__(self) -> Iterator[K]:
        size = self._size
        for key in self._keys():
            yield key
            if self._size != size:
                raise RuntimeError("the Table changed size during iteration")

    def __repr__(self) -> str:
        return f"Table({dict(self._plain_items())!r})"

    def __reduce__(self) -> tuple[type[Self], tuple[list[tuple[K, V]]]]:
        return type(self), (list(self.items()),)

    def popitem(self) -> tuple[K, V]:
        """Remove and return the newest entry, as a dict does.

        Raises:
            KeyError: The table is empty.
        """
        touched, first_new = self._draft.touched, self._first_new_position
        new = (key for key, entry in reversed(touched.items()) if entry and entry[0] >= first_new)
        old = (key for key in reversed(self._draft.base.entries()) if key in self)
        for key in chain(new, old):
            return key, self.pop(key)
        raise KeyError("the Table is empty")

    def clear(self) -> None:
        self._draft = Draft()
        self._size = 0

    def _keys(self) -> Iterator[K]:
        touched, first_new = self._draft.touched, self._first_new_position
        for key, old in self._draft.base.entries().items():
            if (entry := touched.get(key, old)) is not None and entry[0] < first_new:
                yield key
        yield from [key for key, entry in touched.items() if entry and entry[0] >= first_new]

    def _plain_items(self) -> Iterator[tuple[K, V]]:
        return ((key, entry[1]) for key in self._keys() if (entry := self._draft.peek(key)))

    def _restore(self, items: dict[K, V], positions: list[int]) -> Version:
        self._size = len(items)
        self._next_position = self._first_new_position = positions[-1] + 1 if positions else 0
        entries = zip(positions, items.values(), strict=True)
        self._draft = Draft(Version(dict(zip(items, entries, strict=True))))
        return self._draft.base

    def _checkpoint(self) -> Self:
        duplicate = object.__new__(type(self))
        duplicate._draft = self._draft.checkpoint()
        duplicate._size = self._size
        self._first_new_position = self._next_position
        duplicate._next_position = duplicate._first_new_position = self._next_position
        return duplicate

    def _clone(self, copier: Copier) -> Self:
        duplicate = object.__new__(type(self))
        Table.__init__(duplicate, ((key, copier(value)) for key, value in self._plain_items()))
        return duplicate
