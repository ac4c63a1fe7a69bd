"""What `Log` and `Table` have in common: a frozen version, and the changes on top of it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from typing import Any

from .copying import ATOMS, Copies, CopyFunction, DeepCopier, Versioned, snapshot
from .pauses import CONVERSION_COST, count_work, paced
from .versions import Changes, Entry, Version

_BATCH_SIZE = 250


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

    def _freeze(self, copy: Callable[[Any], Any] | None = snapshot) -> Version:
        """Return the current state as a version. `copy=None` says that no one holds the values.

        The entries move to the base in batches, so a reader sees the same contents at every pause.
        """
        keys = list(self._touched)
        for start in range(0, len(keys), _BATCH_SIZE):
            self._freeze_batch(batch := keys[start : start + _BATCH_SIZE], copy)
            count_work(len(batch) * CONVERSION_COST)
        if keys and not self._touched:
            self._touched = {}  # An emptied dict keeps its memory.
        return self._base

    def _freeze_batch(self, keys: list[Hashable], copy: Callable[[Any], Any] | None) -> None:
        changes: Changes = {}
        for key in keys:
            entry = self._touched.get(key)
            if copy is not None and entry is not None and type(entry[1]) not in ATOMS:
                entry = entry[0], copy(entry[1])
            changes[key] = entry
        for key in keys:
            if key in self._touched:
                del self._touched[key]
            else:  # Another task has frozen it during a pause.
                del changes[key]
        self._base = self._base.derive(changes)

    @staticmethod
    def _copy_function(copier: DeepCopier) -> CopyFunction:
        """A copy shares the frozen entries. For a checkpoint, all the entries are frozen first."""

        def copy_draft(draft: Draft, copies: Copies) -> object:
            if (own_id := id(draft)) in copies:
                return copies[own_id]
            if draft._touched:
                copier.check_small(len(draft._touched) * CONVERSION_COST, copies)
                if copier.for_checkpoint:
                    draft._freeze(copier.copy)
            duplicate = copies[own_id] = object.__new__(type(draft))
            duplicate._base, duplicate._touched = draft._base, {}
            duplicate._size, duplicate._next_position = draft._size, draft._next_position
            if draft._touched:
                for key, it in paced(draft._touched.copy().items()):
                    duplicate._touched[key] = it and (it[0], copier.copy_part(it[1], copies))
            return duplicate

        return copy_draft
