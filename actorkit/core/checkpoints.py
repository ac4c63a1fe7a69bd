"""The committed states of a scratchpad."""

from __future__ import annotations

import math
from operator import length_hint
from typing import Any

import attrs

from ..base import stored_as
from ..values import Copies, Versioned, field_names, isolate, snapshot
from .events import logger

# Copying this many items takes about a millisecond. Counting them, unlike timing them, gives the
# same answer in every run.
_SLOW_WEIGHT = 20_000
_CONTAINER_WEIGHT = 20
# Weighing a small scratchpad costs half as much as copying it, so most checkpoints are not weighed.
_WEIGH_EVERY = 16

KEPT = 3


@attrs.frozen
class Checkpoint:
    """A copy of a committed scratchpad, as `ref.checkpoints()` returns it.

    Attributes:
        id: The number to pass to `ref.rollback`.
        handler: The name of the handler whose turn committed it, or None for the first state.
        scratchpad: The copy.
    """

    id: int
    handler: str | None
    scratchpad: Any


# The name of the handler, and the copy of the scratchpad.
_Saved = tuple[str | None, object]


class Checkpoints:
    """An actor's last three committed scratchpads. Callers only ever get copies of them."""

    __slots__ = ("_path", "_saved", "_latest_id", "_next_weighing")

    def __init__(self, path: str, scratchpad: object, first_id: int = 0) -> None:
        self._path = path
        self._saved: list[_Saved] = []
        self._latest_id = first_id - 1
        self._next_weighing: float = self._latest_id
        self.commit(None, scratchpad)

    def commit(self, handler: str | None, scratchpad: object) -> None:
        is_weighed = self._latest_id >= self._next_weighing
        copy = self._copy_and_weigh(scratchpad) if is_weighed else snapshot(scratchpad)
        saved = self._saved
        saved.append((handler, copy))
        if len(saved) > KEPT:  # A deque would take 500 bytes more for each actor.
            del saved[0]
        self._latest_id += 1

    def prepare(self, handler: str | None, scratchpad: object) -> _Saved:
        """The first half of `commit`, for an external committer. `keep` is the second half."""
        is_weighed = self._latest_id >= self._next_weighing
        return handler, self._copy_and_weigh(scratchpad) if is_weighed else snapshot(scratchpad)

    def keep(self, saved: _Saved) -> None:
        self._saved.append(saved)
        del self._saved[:-KEPT]
        self._latest_id += 1

    def amend(self, scratchpad: object) -> None:
        """Make a change from outside any turn part of the latest checkpoint."""
        self._saved[-1] = self.prepare(self._saved[-1][0], scratchpad)

    def latest(self) -> object:
        return snapshot(self._saved[-1][1])

    def restore(self, checkpoint_id: int) -> object:
        kept = self._by_id()
        if checkpoint_id not in kept:
            raise unknown_checkpoint(self._path, checkpoint_id, [*kept])
        return snapshot(kept[checkpoint_id][1])

    def list(self) -> list[Checkpoint]:
        return [
            Checkpoint(id, handler, isolate(scratchpad))
            for id, (handler, scratchpad) in self._by_id().items()
        ]

    def _by_id(self) -> dict[int, _Saved]:
        return dict(enumerate(self._saved, self._latest_id + 1 - len(self._saved)))

    def _copy_and_weigh(self, scratchpad: object) -> object:
        copies: Copies = {}
        copy = snapshot(scratchpad, copies)
        if _weight(copies) > _SLOW_WEIGHT:
            self._next_weighing = math.inf
            logger.warning(
                "%s: checkpoints are slow, because every turn copies all of %s. Make it a Log or"
                " a Table, which cost only what a turn touches",
                self._path,
                _heaviest_field(copy),
            )
        elif len(self._saved) == KEPT:
            self._next_weighing = self._latest_id + _WEIGH_EVERY
        return copy


@stored_as("actorkit.core.checkpoints.UnknownCheckpoint")
class UnknownCheckpoint(LookupError):
    pass


def unknown_checkpoint(path: str, wanted: int, kept: list[int]) -> UnknownCheckpoint:
    return UnknownCheckpoint(f"{path} has no checkpoint {wanted}: it keeps {kept}")


def _weight(copies: Copies) -> int:
    weight = 0
    for copy in copies.values():
        weight += _CONTAINER_WEIGHT + (0 if isinstance(copy, Versioned) else length_hint(copy))
    return weight


def _heaviest_field(scratchpad: object) -> str:
    def weigh(name: str) -> int:
        copies: Copies = {}
        snapshot(getattr(scratchpad, name, None), copies)
        return _weight(copies)

    names = field_names(type(scratchpad))
    return f"scratchpad.{max(names, key=weigh)}" if names else "the scratchpad"
