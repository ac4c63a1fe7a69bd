"""The committed states of a scratchpad."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from operator import length_hint
from typing import Any, NamedTuple

import attrs

from ..base import stored_as
from ..values import (
    Copier,
    Flat,
    Versioned,
    field_names,
    flattener,
    isolate,
    snapshot,
    unflatten,
)
from .events import logger

# Copying this many items takes about a millisecond. Counting them, unlike timing them, gives the
# same answer in every run.
_SLOW_WEIGHT = 20_000
_CONTAINER_WEIGHT = 20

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


class _Copied(NamedTuple):
    handler: str | None
    scratchpad: object


# Both begin with the name of the handler.
_Saved = Flat | _Copied


class Checkpoints:
    """An actor's last three committed scratchpads. Callers only ever get copies of them."""

    __slots__ = ("_path", "_kind", "_flatten", "_saved", "_latest_id", "_warned")

    def __init__(self, path: str, scratchpad: object, first_id: int = 0) -> None:
        self._path = path
        self._warned = False
        kind: type = type(scratchpad)
        self._kind, self._flatten = kind, flattener(kind)
        self._saved: deque[_Saved] = deque(maxlen=KEPT)
        self._latest_id = first_id - 1
        self.commit(None, scratchpad)

    def commit(self, handler: str | None, scratchpad: object) -> None:
        flatten = self._flatten
        self._saved.append(flatten(handler, scratchpad) or _Copied(handler, self._copy(scratchpad)))
        self._latest_id += 1

    def prepare(self, handler: str | None, scratchpad: object) -> _Saved:
        """The first half of `commit`, for an external committer. `keep` is the second half."""
        return self._flatten(handler, scratchpad) or _Copied(handler, self._copy(scratchpad))

    def keep(self, saved: _Saved) -> None:
        self._saved.append(saved)
        self._latest_id += 1

    def amend(self, scratchpad: object) -> None:
        """Make a change from outside any turn part of the latest checkpoint."""
        self._saved[-1] = _Copied(self._saved[-1][0], self._copy(scratchpad))

    def latest(self) -> object:
        return self._rebuild(self._saved[-1], snapshot)

    def restore(self, checkpoint_id: int) -> object:
        kept = self._by_id()
        if checkpoint_id not in kept:
            raise unknown_checkpoint(self._path, checkpoint_id, [*kept])
        return self._rebuild(kept[checkpoint_id], snapshot)

    def list(self) -> list[Checkpoint]:
        return [
            Checkpoint(id, saved[0], self._rebuild(saved, isolate))
            for id, saved in self._by_id().items()
        ]

    def _by_id(self) -> dict[int, _Saved]:
        return dict(enumerate(self._saved, self._latest_id + 1 - len(self._saved)))

    def _rebuild(self, saved: _Saved, copier: Callable[[object], object]) -> object:
        if isinstance(saved, _Copied):
            return copier(saved.scratchpad)
        return unflatten(self._kind, saved)

    def _copy(self, scratchpad: object) -> object:
        copier = Copier(for_checkpoint=True)
        saved = copier.copy_root(scratchpad)
        if not self._warned and _weight(copier) > _SLOW_WEIGHT:
            self._warned = True
            logger.warning(
                "%s: checkpoints are slow, because every turn copies all of %s. Make it a Log or"
                " a Table, which cost only what a turn touches",
                self._path,
                _heaviest_field(saved),
            )
        return saved


@stored_as("actorkit.core.checkpoints.UnknownCheckpoint")
class UnknownCheckpoint(LookupError):
    pass


def unknown_checkpoint(path: str, wanted: int, kept: list[int]) -> UnknownCheckpoint:
    return UnknownCheckpoint(f"{path} has no checkpoint {wanted}: it keeps {kept}")


def _weight(copier: Copier) -> int:
    weight = 0
    for copy in copier.copies.values():
        weight += _CONTAINER_WEIGHT + (0 if isinstance(copy, Versioned) else length_hint(copy))
    return weight


def _heaviest_field(scratchpad: object) -> str:
    def weigh(name: str) -> int:
        copier = Copier(for_checkpoint=True)
        copier(getattr(scratchpad, name, None))
        return _weight(copier)

    names = field_names(type(scratchpad))
    return f"scratchpad.{max(names, key=weigh)}" if names else "the scratchpad"
