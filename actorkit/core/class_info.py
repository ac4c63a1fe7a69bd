"""What actorkit works out about an actor class, once, when the class is defined."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, ClassVar, ForwardRef, Protocol, TypeVar, get_args, get_origin

import attrs

from ..codec import Json, TypeHint, resolve_hint
from ..values import ATOMS, is_copied
from .handlers import Handler, Method


class ActorInstance(Protocol):
    """What the core needs from an instance of `Actor`."""

    _actorkit_class_info: ClassVar[ActorClassInfo]
    scratchpad: Any

    def lifespan(self) -> AbstractAsyncContextManager[None]: ...

    def upgrade(self, data: Json, version: int) -> Json: ...


@attrs.frozen
class ActorClassInfo:
    """It is one attribute of the class, which leaves all other attribute names to the user."""

    handlers: dict[Method, Handler]
    has_lifespan: bool
    scratchpad_type: TypeHint
    version: int = 1
    has_conditions: bool = False

    def first_scratchpad(self, path: str, actor: ActorInstance) -> object:
        """Return the initial value, which the caller must copy."""
        if hasattr(actor, "scratchpad"):
            scratchpad = actor.scratchpad
        else:
            scratchpad = _default(path, type(actor).__name__, self.scratchpad_type)
        kind: type = type(scratchpad)
        if not (kind in ATOMS or is_copied(kind)):
            raise TypeError(
                f"{path}: a {kind.__name__} cannot be checkpointed; make the scratchpad an attrs"
                " class or a dataclass"
            )
        return scratchpad


def class_info_of(cls: type | None) -> ActorClassInfo | None:
    return getattr(cls, "_actorkit_class_info", None)


def scratchpad_type(cls: type) -> TypeHint:
    """The `S` of `Actor[S]`, followed through generic base classes."""
    for base in vars(cls).get("__orig_bases__", ()):
        origin = get_origin(base)
        if (inherited := class_info_of(origin)) is not None:
            given = dict(zip(origin.__parameters__, get_args(base), strict=False))
            return given.get(inherited.scratchpad_type, inherited.scratchpad_type)
    kinds = (known.scratchpad_type for base in cls.__bases__ if (known := class_info_of(base)))
    return next((kind for kind in kinds if not isinstance(kind, TypeVar)), None)


def _default(path: str, actor: str, kind: Any) -> object:
    if kind is None or kind is Any or isinstance(kind, TypeVar):
        return None
    if isinstance(kind, ForwardRef):
        raise TypeError(f"{path}: define the scratchpad's class before {actor}, without quotes")
    make: Callable[[], object] = kind if isinstance(kind, type) else get_origin(kind) or kind
    try:
        return make()
    except TypeError as error:
        raise TypeError(
            f"{path}: the scratchpad of {actor} starts as {getattr(kind, '__name__', kind)}(), but"
            f" {error}. Give every field a default, or assign self.scratchpad in __init__"
        ) from None


def scratchpad_type_of(actor: ActorInstance) -> TypeHint:
    kind = actor._actorkit_class_info.scratchpad_type
    if kind is None or kind is Any or isinstance(kind, TypeVar):
        kind = Any if actor.scratchpad is None else type(actor.scratchpad)
    return resolve_hint(kind, type(actor))
