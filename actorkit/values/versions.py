"""The storage behind `Log` and `Table`: a dict that keeps its past versions as differences."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, Generic, TypeVar

from .copying import ATOMS, snapshot

K = TypeVar("K")
V = TypeVar("V")

# A position in the order of insertion, and the value.
Entry = tuple[int, Any]
# None means that the key is absent.
Changes = dict[Any, Entry | None]

_MAX_STEPS_WITHOUT_REROOTING = 3


class Version:
    """One immutable state of the dict. Versions that derive from each other form a family.

    Only one version of a family, the root, holds the whole dict. Every other version holds its
    differences from a neighbour, and becomes the root when all its entries are needed (Baker's
    rerooting). Old versions point to newer versions, so an unused old version is freed.
    """

    __slots__ = ("family", "_data", "_neighbour")

    def __init__(self, entries: dict[Any, Entry], family: object = None) -> None:
        self.family = family or object()
        self._data: dict[Any, Any] = entries
        self._neighbour: Version | None = None

    def entries(self) -> dict[Any, Entry]:
        if self._neighbour is not None:
            self._reroot()
        return self._data

    def get(self, key: Hashable) -> Entry | None:
        # Avoid rerooting near the root, so that a query does not have to copy the whole dict.
        version, steps = self, 0
        while version._neighbour is not None and key not in version._data:
            version, steps = version._neighbour, steps + 1
            if steps > _MAX_STEPS_WITHOUT_REROOTING:
                return self.entries().get(key)
        return version._data.get(key)

    def undo_to(self, older: Version) -> Changes:
        """Return the entries of `older` for the keys at which the two versions may differ."""
        self.entries()  # This makes `self` the root.
        changes: Changes = {}
        while older._neighbour is not None:
            changes, older = older._data | changes, older._neighbour
        return changes

    def derive(self, changes: Changes) -> Version:
        newer = Version(self.entries(), self.family)
        self._data, self._neighbour = _apply(newer._data, changes), newer
        return newer

    def _reroot(self) -> None:
        path = [self]
        while (neighbour := path[-1]._neighbour) is not None:
            path.append(neighbour)
        root = path.pop()
        entries = dict(root._data)  # A turn may be iterating over the old root's dict.
        for version in reversed(path):
            root._data, root._neighbour = _apply(entries, version._data), version
            root = version
        # Restored entries were added at the end, so sort them back into their positions.
        self._data = dict(sorted(entries.items(), key=lambda item: item[1][0]))
        self._neighbour = None


def _apply(entries: dict[Any, Entry], changes: Changes) -> Changes:
    """Apply the changes, and return the changes that would undo them."""
    undo: Changes = {}
    for key, entry in changes.items():
        old = undo[key] = entries.get(key)
        if old is not None and (entry is None or entry[0] != old[0]):
            del entries[key]
        if entry is not None:
            entries[key] = entry
    return undo


class Draft(Generic[K, V]):
    """A base version, with the entries that have been written or may have been changed since."""

    __slots__ = ("base", "touched")

    def __init__(self, base: Version | None = None) -> None:
        self.base = base or Version({})
        self.touched: dict[K, tuple[int, V] | None] = {}

    def peek(self, key: Any) -> tuple[int, V] | None:
        return self.touched[key] if key in self.touched else self.base.get(key)

    def read(self, key: K) -> V:
        """Return a value that the caller may change in place without changing the base version."""
        if (entry := self.peek(key)) is None:
            raise KeyError(key)
        position, value = entry
        if type(value) in ATOMS or key in self.touched:
            return value
        duplicate = snapshot(value)
        if duplicate is not value:
            self.touched[key] = (position, duplicate)
        return duplicate

    def delete(self, key: K) -> None:
        if key in self.base.entries():
            self.touched[key] = None
        else:
            del self.touched[key]

    def checkpoint(self) -> Draft[K, V]:
        if self.touched:
            changes: Changes = {
                key: entry and (entry[0], snapshot(entry[1])) for key, entry in self.touched.items()
            }
            self.base, self.touched = self.base.derive(changes), {}
        return Draft(self.base)
