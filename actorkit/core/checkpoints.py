"""The committed states of a scratchpad."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable
from operator import length_hint
from typing import Any

import attrs

from .copying import ATOMS, Copier, Versioned, flat_copier, isolate, snapshot

logger = logging.getLogger("actorkit")

# Copying this many items takes about a millisecond. Counting them, unlike timing them, gives the
# same answer in every run.
_SLOW_WEIGHT = 20_000
_CONTAINER_WEIGHT = 20


@attrs.frozen
class Checkpoint:
    """A committed scratchpad, and the handler whose turn left it so (None for the first)."""

    id: int
    handler: str | None
    scratchpad: Any


_Saved = tuple[int, str | None, Any]


class Checkpoints:
    """The last three states. Nothing that is kept here is ever handed out."""

    __slots__ = ("_path", "_latest", "_previous", "_oldest", "_copy_flat", "_warned")

    def __init__(self, path: str, scratchpad: object) -> None:
        self._path = path
        self._warned = False
        kind: type = type(scratchpad)
        self._copy_flat: Callable[[Any], Any] = flat_copier(kind)
        self._latest: _Saved = (0, None, self._copy(scratchpad))
        self._previous: _Saved | None = None
        self._oldest: _Saved | None = None

    def commit(self, handler: str, scratchpad: object) -> None:
        saved = self._copy_flat(scratchpad)
        if saved is None:
            saved = self._copy(scratchpad)
        self._oldest = self._previous
        self._previous = latest = self._latest
        self._latest = (latest[0] + 1, handler, saved)

    def amend(self, scratchpad: object) -> None:
        """Make a change from outside any turn part of the latest checkpoint."""
        self._latest = (*self._latest[:2], self._copy(scratchpad))

    def latest(self) -> Any:
        saved = self._latest[2]
        twin = self._copy_flat(saved)
        return snapshot(saved) if twin is None else twin

    def restore(self, checkpoint_id: int) -> Any:
        for kept_id, _, saved in self._kept():
            if kept_id == checkpoint_id:
                return snapshot(saved)
        kept = [kept_id for kept_id, _, _ in self._kept()]
        raise UnknownCheckpoint(f"{self._path} has no checkpoint {checkpoint_id}: it keeps {kept}")

    def list(self) -> list[Checkpoint]:
        return [Checkpoint(*saved[:2], isolate(saved[2])) for saved in self._kept()]

    def _kept(self) -> tuple[_Saved, ...]:
        return tuple(saved for saved in (self._oldest, self._previous, self._latest) if saved)

    def _copy(self, scratchpad: object) -> object:
        if type(scratchpad) in ATOMS:
            return scratchpad
        copier = Copier(for_checkpoint=True)
        saved = copier.whole(scratchpad)
        if not self._warned and _weight(copier) > _SLOW_WEIGHT:
            self._warned = True
            logger.warning(
                "%s: checkpoints are slow, because every turn copies all of %s. Make it a Log or"
                " a Table, which cost only what a turn touches",
                self._path,
                _heaviest_field(saved),
            )
        return saved


class UnknownCheckpoint(LookupError):
    pass


def _weight(copier: Copier) -> int:
    weight = 0
    for twin in copier.twins.values():
        weight += _CONTAINER_WEIGHT + (0 if isinstance(twin, Versioned) else length_hint(twin))
    return weight


def _heaviest_field(scratchpad: Any) -> str:
    def weigh(name: str) -> int:
        copier = Copier(for_checkpoint=True)
        copier(getattr(scratchpad, name, None))
        return _weight(copier)

    names = field_names(type(scratchpad))
    return f"scratchpad.{max(names, key=weigh)}" if names else "the scratchpad"


def field_names(kind: type) -> list[str]:
    if attrs.has(kind):
        return list(attrs.fields_dict(kind))
    return (
        [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    )
