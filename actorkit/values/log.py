"""The `Log` container, a sequence with cheap checkpoints."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Self, TypeVar, overload

from supervisors.utils import check_count

from .draft import Draft
from .versions import Version

T = TypeVar("T")


class Log(Draft, Sequence[T]):
    """A sequence for scratchpads, whose checkpoint costs only the entries that the turn touched.

    It grows at the end and is trimmed from the front. Its entries may be changed in place.

    Reading a mutable entry counts as touching it. A commit keeps a copy of each touched entry, so
    in a later turn get the entry from the log again. A slice of a log is a list.

    Args:
        items: The initial entries.
    """

    __slots__ = ()

    def __init__(self, items: Iterable[T] = ()) -> None:
        self._start_from(Version())
        self.extend(items)

    def append(self, item: T) -> None:
        """Add an entry at the end.

        Args:
            item: The new entry.
        """
        position = self._next_position
        self._touched[position] = (position, item)
        self._next_position = position + 1
        self._size += 1

    def extend(self, items: Iterable[T]) -> None:
        """Add several entries at the end.

        Args:
            items: The new entries, in order.
        """
        for item in list(items):
            self.append(item)

    def trim(self, *, keep: int) -> None:
        """Drop the oldest entries. The first remaining entry then has the index 0.

        Args:
            keep: How many entries may remain.

        Raises:
            ValueError: `keep` is not a whole number of at least 0.
        """
        check_count("Log.trim: keep", keep, least=0)
        for position in range(self._start, self._next_position - keep):
            self._delete(position)

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...
    def __getitem__(self, index: int | slice) -> T | list[T]:
        try:
            positions = range(self._start, self._next_position)[index]
        except IndexError:
            raise IndexError(f"no entry {index} in a Log of {len(self)}") from None
        if isinstance(positions, range):
            return [self._read(position) for position in positions]
        item: T = self._read(positions)
        return item

    def __iter__(self) -> Iterator[T]:
        return map(self._read, range(self._start, self._next_position))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Log | list):
            return NotImplemented
        items = list(other._plain_items()) if isinstance(other, Log) else other
        return list(self._plain_items()) == items

    def __repr__(self) -> str:
        return f"Log({list(self._plain_items())!r})"

    def __reduce__(self) -> tuple[type[Self], tuple[list[T]]]:
        return type(self), (list(self),)

    @property
    def _start(self) -> int:
        """The position of the first entry."""
        return self._next_position - self._size

    def _plain_items(self) -> Iterator[T]:
        if not self._touched:
            return self._base.values()
        if not self._base.next_position:  # Nothing has been frozen yet.
            return map(itemgetter(1), filter(None, self._touched.values()))
        entries = map(self._peek, range(self._start, self._next_position))
        return (entry[1] for entry in entries if entry)

    def _load(self, position: int, item: T) -> None:
        if not self._size:
            self._next_position = position
        Log.append(self, item)
