"""What actorkit knows of an actor class. It is kept apart, to leave users their attribute names."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ForwardRef, TypeVar, get_args, get_origin

import attrs

from ..base import DataError, stored_as
from ..codec import resolved
from ..values import ATOMS, is_copied, isolate
from .checkpoints import UnknownCheckpoint
from .handlers import Handler, handler


@handler(raises=(UnknownCheckpoint, DataError))
@stored_as("$rollback")  # The prefix keeps it apart from a user's handler of this name.
async def rollback(actor: Any, checkpoint_id: int) -> None:
    """The one handler that every actor has."""
    actor.scratchpad = await actor._actorkit_cell.turns.scratchpad_at(checkpoint_id)


class BuiltIn:
    rollback = rollback


@attrs.frozen
class ActorClassInfo:
    handlers: dict[Any, Handler]
    has_lifespan: bool
    scratchpad_type: Any
    version: int = 1

    def first_scratchpad(self, path: str, actor: Any) -> Any:
        if hasattr(actor, "scratchpad"):
            scratchpad = isolate(actor.scratchpad)
        else:
            scratchpad = isolate(_default(path, type(actor).__name__, self.scratchpad_type))
        kind: type = type(scratchpad)
        if not (kind in ATOMS or is_copied(kind)):
            raise TypeError(
                f"{path}: a {kind.__name__} cannot be checkpointed; make the scratchpad an attrs"
                " class or a dataclass"
            )
        return scratchpad


def class_info_of(cls: Any) -> ActorClassInfo | None:
    class_info: ActorClassInfo | None = getattr(cls, "_actorkit_class_info", None)
    return class_info


def scratchpad_type(cls: type) -> Any:
    """The `S` of `Actor[S]`, followed through generic base classes."""
    for base in vars(cls).get("__orig_bases__", ()):
        origin = get_origin(base)
        if (inherited := class_info_of(origin)) is not None:
            given = dict(zip(origin.__parameters__, get_args(base), strict=False))
            return given.get(inherited.scratchpad_type, inherited.scratchpad_type)
    kinds = (known.scratchpad_type for base in cls.__bases__ if (known := class_info_of(base)))
    return next((kind for kind in kinds if not isinstance(kind, TypeVar)), None)


def _default(path: str, actor: str, kind: Any) -> Any:
    if kind is None or kind is Any or isinstance(kind, TypeVar):
        return None
    if isinstance(kind, ForwardRef):
        raise TypeError(f"{path}: define the scratchpad's class before {actor}, without quotes")
    make: Callable[[], Any] = get_origin(kind) or kind
    try:
        return make()
    except TypeError as error:
        raise TypeError(
            f"{path}: the scratchpad of {actor} starts as {getattr(kind, '__name__', kind)}(), but"
            f" {error}. Give every field a default, or assign self.scratchpad in __init__"
        ) from None


def scratchpad_type_of(actor: Any) -> Any:
    kind = actor._actorkit_class_info.scratchpad_type
    if kind is None or kind is Any or isinstance(kind, TypeVar):
        kind = Any if actor.scratchpad is None else type(actor.scratchpad)
    return resolved(kind, type(actor))
