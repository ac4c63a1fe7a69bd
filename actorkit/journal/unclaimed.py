"""The rule by which a later run of a turn finds its recorded calls.

A call claims the earliest record that fits it, and no record is claimed twice. Both the journal and
the replay of a trace use this rule. They differ only in their keys and in their test of what fits.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

K = TypeVar("K", bound=Hashable)
R = TypeVar("R")


class UnclaimedRecords(dict[K, deque[R]]):
    """The records that this run has not claimed yet, by key, in their recorded order."""

    def __init__(self, records: Iterable[tuple[K, R]] = ()) -> None:
        for key, record in records:
            self.add(key, record)

    def add(self, key: K, record: R) -> None:
        self.setdefault(key, deque()).append(record)

    def first(self, key: K, fits: Callable[[R], bool] = lambda record: True) -> R | None:
        return next(filter(fits, self.get(key, ())), None)

    def claim(self, key: K, record: R) -> R:
        self[key].remove(record)
        if not self[key]:
            del self[key]
        return record
