"""The committed states of a scratchpad."""

from __future__ import annotations

import math
from operator import length_hint
from typing import Any

import attrs

from ..base import stored_as
from ..values import (
    Copies,
    NotSmall,
    Versioned,
    field_names,
    isolate,
    paced,
    small_snapshot_function,
    snapshot,
    snapshot_if_small,
    too_deep_to_copy,
)
from .events import logger

# Copying this many items takes about a millisecond. Counting them, unlike timing them, gives the
# same answer in every run.
_SLOW_WEIGHT = 20_000
_CONTAINER_WEIGHT = 20
# Weighing a scratchpad costs half as much as copying it, so most checkpoints are not weighed.
_FIRST_WEIGHED, _WEIGH_EVERY = 3, 64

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
    """An actor's last three committed scratchpads. Nothing may ever change them.

    The methods that copy a scratchpad of any size may be called under `in_slices`.
    """

    __slots__ = ("_path", "_cls", "_copy", "_oldest", "_previous", "_latest", "_id", "_weigh_at")

    def __init__(self, path: str, first_copy: object, first_id: int = 0) -> None:
        self._path = path
        cls: type = type(first_copy)
        self._cls, self._copy = cls, small_snapshot_function(cls)
        self._oldest: _Saved | None = None
        self._previous: _Saved | None = None
        self._id = first_id
        """The id of the latest checkpoint."""
        self._weigh_at: float = first_id + _FIRST_WEIGHED
        self._latest: _Saved = None, first_copy

    @property
    def committed(self) -> object:
        """The latest checkpoint itself, for a caller that only reads it."""
        return self._latest[1]

    def commit_if_small(self, handler: str | None, scratchpad: object) -> bool:
        """Do `copy_if_small` and `keep`, or return False. Most turns need neither call."""
        try:
            if type(scratchpad) is self._cls and self._id != self._weigh_at:
                copy_function = self._copy
                copy = copy_function(scratchpad)
            else:
                copy = self.copy_if_small(scratchpad)
        except NotSmall:
            return False
        except RecursionError:
            raise too_deep_to_copy(scratchpad) from None
        self._oldest, self._previous, self._latest = self._previous, self._latest, (handler, copy)
        self._id += 1
        return True

    def copy_if_small(self, scratchpad: object) -> object:
        """Copy a scratchpad for `keep`, or raise `NotSmall`."""
        cls: type = type(scratchpad)  # A handler may have assigned a scratchpad of another class.
        self._cls, self._copy = cls, small_snapshot_function(cls)
        copies: Copies = {}
        copy = snapshot_if_small(scratchpad, copies)
        self._warn_if_slow(copy, copies)
        return copy

    def prepare(self, handler: str | None, scratchpad: object) -> _Saved:
        """Copy a large scratchpad, which `keep` can then commit."""
        copies: Copies = {}
        copy = snapshot(scratchpad, copies)
        self._warn_if_slow(copy, copies)
        return handler, copy

    def keep(self, saved: _Saved) -> None:
        self._oldest, self._previous, self._latest = self._previous, self._latest, saved
        self._id += 1

    def amend(self, scratchpad: object) -> None:
        """Make a change from outside any turn part of the latest checkpoint."""
        self._latest = self._latest[0], snapshot(scratchpad)

    def latest(self) -> object:
        return snapshot(self._latest[1])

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
        kept = enumerate((self._oldest, self._previous, self._latest), self._id + 1 - KEPT)
        return {id: saved for id, saved in kept if saved is not None}

    def _warn_if_slow(self, copy: object, copies: Copies) -> None:
        if self._id < self._weigh_at:
            return
        if _weight(copies) <= _SLOW_WEIGHT:
            self._weigh_at = self._id + _WEIGH_EVERY
            return
        self._weigh_at = math.inf  # Warn only once.
        logger.warning(
            "%s: checkpoints are slow, because every turn copies all of %s. Make it a Log or"
            " a Table, which cost only what a turn touches",
            self._path,
            _heaviest_field(copy),
        )


@stored_as("actorkit.core.checkpoints.UnknownCheckpoint")
class UnknownCheckpoint(LookupError):
    pass


def unknown_checkpoint(path: str, wanted: int, kept: list[int]) -> UnknownCheckpoint:
    return UnknownCheckpoint(f"{path} has no checkpoint {wanted}: it keeps {kept}")


def _weight(copies: Copies) -> int:
    weight = 0
    for copy in paced(copies.values()):
        weight += _CONTAINER_WEIGHT + (0 if isinstance(copy, Versioned) else length_hint(copy))
    return weight


def _heaviest_field(scratchpad: object) -> str:
    def weigh(name: str) -> int:
        copies: Copies = {}
        snapshot(getattr(scratchpad, name, None), copies)
        return _weight(copies)

    names = field_names(type(scratchpad))
    return f"scratchpad.{max(names, key=weigh)}" if names else "the scratchpad"
