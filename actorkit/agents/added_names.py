"""Lets a subclass from the first release keep a name that `Agent` or `Team` has gained since."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from typing_extensions import Format, get_annotations

from ..core import logger
from .middleware import Middleware

_ADDED_NAMES = (
    "deps",
    "forward",
    "load",
    "middleware",
    "transcript",
    "truncate",
    "unwatch",
    "watch",
)
_HOOKS = ("wrap_run", "wrap_model", "wrap_tool")


def keep_own_names(cls: type) -> None:
    """Prevent actorkit's newer attributes from replacing those that the user has declared."""
    annotations = get_annotations(cls, format=Format.FORWARDREF)
    for name in _ADDED_NAMES:
        owners = [base for base in cls.__mro__ if name in vars(base)]
        if not owners or not _is_ours(owners[0]):
            continue
        if mixin := next((base for base in owners if not _is_ours(base)), None):
            setattr(cls, name, vars(mixin)[name])  # As in `class Mine(Agent, Mixin)`.
        elif name in annotations:
            setattr(cls, name, _WithoutDefault(name, vars(owners[0])[name]))


def _is_ours(cls: type) -> bool:
    return cls.__module__.startswith("actorkit.")


class _WithoutDefault:
    """Hides an inherited attribute from `dataclass`, which would take it as a field's default."""

    def __init__(self, name: str, inherited: Any) -> None:
        self._name, self._inherited = name, inherited

    def __get__(self, instance: object, owner: type) -> object:
        if instance is None:
            raise AttributeError(f"{owner.__name__} declares {self._name} without a value")
        bind = getattr(self._inherited, "__get__", None)
        return self._inherited if bind is None else bind(instance, owner)


def middleware_in(value: object, owner: type) -> Sequence[Middleware]:
    """Return the middleware in an agent's attribute, or none if the attribute means something else.

    Raises:
        TypeError: The value is invalid, and involves `Middleware`, which the first release lacked.
    """
    if isinstance(value, tuple | list) and all(isinstance(each, Middleware) for each in value):
        return value
    parts = [*value.values()] if isinstance(value, Mapping) else value
    items = parts if isinstance(parts, tuple | list | set | frozenset) else [value]
    if any(issubclass(it if isinstance(it, type) else type(it), Middleware) for it in items):
        check_middleware(value, owner)
    if any(map(_may_be_meant_as_middleware, items)):
        _warn_once(owner)
    return ()


def check_middleware(value: object, owner: type) -> None:
    if not (isinstance(value, tuple | list) and all(isinstance(it, Middleware) for it in value)):
        raise TypeError(
            f"{owner.__name__}.middleware is a tuple of instances, such as (Mine(),),"
            f" not {value!r:.100}"
        )


def _may_be_meant_as_middleware(item: object) -> bool:
    return callable(item) or isinstance(item, Iterator) or any(hasattr(item, it) for it in _HOOKS)


@lru_cache(maxsize=256)
def _warn_once(owner: type) -> None:
    logger.warning(
        "%s.middleware is not a tuple of Middleware instances, so actorkit does not run it."
        " If the attribute has another purpose, rename it to remove this warning",
        owner.__name__,
    )
