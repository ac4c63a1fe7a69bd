"""The `Log` container, a sequence with cheap checkpoints."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Self, TypeVar, overload

from supervisors.utils import check_count

from .copying import Copier, Versioned
from .versions import Draft, Version

T = TypeVar("T")


class Log(Versioned, Sequence[T]):
    """A sequence for scratchpads, whose checkpoint costs only the entries that the turn touched.

    It grows at the end and is trimmed from the front. Its entries may be changed in place.

    Args:
        items: The initial entries.
    """

    __slots__ = ("_draft", "_start", "_stop")

    def __init__(self, items: Iterable[T] = ()) -> None:
        self._draft: Draft[int, T] = Draft()
        self._start = self._stop = 0
        self.extend(items)

    def append(self, item: T) -> None:
        self._draft.touched[self._stop] = (self._stop, item)
        self._stop += 1

    def extend(self, items: Iterable[T]) -> None:
        for item in list(items):
            self.append(item)

    def trim(self, *, keep: int) -> None:
        """Drop entries from the front, until at most `keep` are left.

        Raises:
            ValueError: `keep` is not a whole number of at least 0.
        """
        check_count("Log.trim: keep", keep, least=0)
        start = max(self._start, self._stop - keep)
        for position in range(self._start, start):
            self._draft.delete(position)
        self._start = start

    def __len__(self) -> int:
        return self._stop - self._start

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...
    def __getitem__(self, index: int | slice) -> T | list[T]:
        try:
            positions = range(self._start, self._stop)[index]
        except IndexError:
            raise IndexError(f"no entry {index} in a Log of {len(self)}") from None
        if isinstance(positions, range):
            return [self._draft.read(position) for position in positions]
        return self._draft.read(positions)

    def __iter__(self) -> Iterator[T]:
        return map(self._draft.read, range(self._start, self._stop))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Log | list):
            return NotImplemented
        return self._plain_items() == (other._plain_items() if isinstance(other, Log) else other)

    def __repr__(self) -> str:
        return f"Log({self._plain_items()!r})"

    def __reduce__(self) -> tuple[type[Self], tuple[list[T]]]:
        return type(self), (list(self),)

    def _plain_items(self) -> list[T]:
        entries = map(self._draft.peek, range(self._start, self._stop))
        return [entry[1] for entry in entries if entry]

    def _restore(self, items: list[T], positions: list[int]) -> Version:
        self._start = positions[0] if positions else 0
        self._stop = self._start + len(items)
        entries = zip(positions, items, strict=True)
        self._draft = Draft(Version({entry[0]: entry for entry in entries}))
        return self._draft.base

    def _checkpoint(self) -> Self:
        duplicate = object.__new__(type(self))
        duplicate._draft = self._draft.checkpoint()
        duplicate._start, duplicate._stop = self._start, self._stop
        return duplicate

    def _clone(self, copier: Copier) -> Self:
        duplicate = object.__new__(type(self))
        Log.__init__(duplicate, map(copier, self._plain_items()))
        return duplicate
