"""What `Log` and `Table` have in common: a frozen version, and the changes on top of it."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any, Self

from .copying import ATOMS, Copies, Versioned, isolate_part, snapshot
from .versions import Changes, Entry, Version


class Draft(Versioned):
    """A base version, with the entries that have been written or may have been changed since.

    The values in the base version are never handed out, so any number of drafts may share it.
    """

    __slots__ = ("_base", "_touched", "_size", "_next_position")

    _base: Version
    _touched: Changes
    """The position and the value of each touched key, or None if the key was deleted."""
    _size: int
    _next_position: int

    def __len__(self) -> int:
        return self._size

    def _start_from(self, empty: Version) -> None:
        self._base, self._touched = empty, {}
        self._size = self._next_position = 0

    def _plain_items(self) -> Iterator[Any]:
        """Iterate over the items without touching them. The caller must not change them."""
        raise NotImplementedError

    def _load(self, position: int, item: Any) -> None:
        """Add a stored item at the end, where it keeps its stored position."""
        raise NotImplementedError

    def _peek(self, key: Hashable) -> Entry | None:
        return self._touched[key] if key in self._touched else self._base.get(key)

    def _read(self, key: Hashable) -> Any:
        """Return a value that the caller may change in place without changing the base version."""
        if (entry := self._peek(key)) is None:
            raise KeyError(key)
        position, value = entry
        if type(value) in ATOMS or key in self._touched:
            return value
        duplicate = snapshot(value)
        if duplicate is not value:
            self._touched[key] = (position, duplicate)
        return duplicate

    def _delete(self, key: Hashable) -> None:
        if self._base.get(key) is None:
            del self._touched[key]
        else:
            self._touched[key] = None
        self._size -= 1

    def _freeze(self, *, copy: bool = True) -> Version:
        """Return the current state as a version. `copy=False` says that no one holds the values."""
        if self._touched:
            changes = self._touched.copy()
            if copy:
                for key, entry in self._touched.items():
                    if entry is not None and type(entry[1]) not in ATOMS:
                        changes[key] = (entry[0], snapshot(entry[1]))
            self._base, self._touched = self._base.derive(changes), {}
        return self._base

    def _checkpoint(self, copies: Copies) -> Self:
        if self._touched:
            self._freeze()
        return self._clone(copies)

    def _clone(self, copies: Copies) -> Self:
        if (own_id := id(self)) in copies:
            return copies[own_id]  # type: ignore[no-any-return]
        duplicate = copies[own_id] = object.__new__(type(self))
        duplicate._base, duplicate._touched = self._base, {}
        duplicate._size, duplicate._next_position = self._size, self._next_position
        if self._touched:
            for key, entry in self._touched.items():
                duplicate._touched[key] = entry and (entry[0], isolate_part(entry[1], copies))
        return duplicate
