"""The storage behind `Log` and `Table`: a dict whose past states cost only their differences."""

from __future__ import annotations

from typing import Any

from .copying import ATOMS, snapshot

# A value with its place in the order of insertion; None stands for an absent key.
Entry = tuple[int, Any]
Changes = dict[Any, Entry | None]

_CLOSE = 3


class Version:
    """One state of the dict, which never changes.

    Only one version of a family holds the dict. Each other holds the changes that lead to it
    from a neighbour, and takes the dict over when it is read (Baker's rerooting). Old versions
    point to newer ones, so one that nobody keeps is freed.
    """

    __slots__ = ("family", "_data", "_neighbour")

    def __init__(self, entries: dict[Any, Entry], family: object = None) -> None:
        self.family = family or object()
        self._data: dict[Any, Any] = entries
        self._neighbour: Version | None = None

    def entries(self) -> dict[Any, Entry]:
        if self._neighbour is not None:
            self._take_over()
        return self._data

    def get(self, key: Any) -> Entry | None:
        """A version close to the holder is read in place: a query must not cost the whole dict."""
        version, steps = self, 0
        while version._neighbour is not None and key not in version._data:
            version, steps = version._neighbour, steps + 1
            if steps > _CLOSE:
                return self.entries().get(key)
        entry: Entry | None = version._data.get(key)
        return entry

    def undo_to(self, older: Version) -> Changes:
        """What another version of the family has, for each key at which the two may differ."""
        self.entries()
        changes: Changes = {}
        while older._neighbour is not None:
            changes, older = older._data | changes, older._neighbour
        return changes

    def derive(self, changes: Changes) -> Version:
        newer = Version(self.entries(), self.family)
        self._data, self._neighbour = _apply(newer._data, changes), newer
        return newer

    def _take_over(self) -> None:
        path = [self]
        while (neighbour := path[-1]._neighbour) is not None:
            path.append(neighbour)
        holder = path.pop()
        entries = dict(holder._data)  # A turn may be iterating over the holder's.
        for version in reversed(path):
            holder._data, holder._neighbour = _apply(entries, version._data), version
            holder = version
        # Entries that came back were added at the end, not in their old places.
        self._data = dict(sorted(entries.items(), key=lambda item: item[1][0]))
        self._neighbour = None


def _apply(entries: dict[Any, Entry], changes: Changes) -> Changes:
    """Make the changes, and return those that undo them."""
    undo: Changes = {}
    for key, entry in changes.items():
        old = undo[key] = entries.get(key)
        if old is not None and (entry is None or entry[0] != old[0]):
            del entries[key]
        if entry is not None:
            entries[key] = entry
    return undo


class Draft:
    """A version, and what has been touched since."""

    __slots__ = ("base", "touched")

    def __init__(self, base: Version | None = None) -> None:
        self.base = base or Version({})
        self.touched: Changes = {}

    def peek(self, key: Any) -> Entry | None:
        return self.touched[key] if key in self.touched else self.base.get(key)

    def read(self, key: Any) -> Any:
        """The value, as one that the caller may change in place."""
        if (entry := self.peek(key)) is None:
            raise KeyError(key)
        place, value = entry
        if type(value) in ATOMS or key in self.touched:
            return value
        own = snapshot(value)
        if own is not value:
            self.touched[key] = (place, own)
        return own

    def delete(self, key: Any) -> None:
        if key in self.base.entries():
            self.touched[key] = None
        else:
            del self.touched[key]

    def checkpoint(self) -> Draft:
        if self.touched:
            changes: Changes = {
                key: entry and (entry[0], snapshot(entry[1])) for key, entry in self.touched.items()
            }
            self.base, self.touched = self.base.derive(changes), {}
        return Draft(self.base)
