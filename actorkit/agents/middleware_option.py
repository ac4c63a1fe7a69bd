"""Reads an agent's `middleware`, which a subclass from the first release may use differently."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache

from ..core import logger
from .middleware import Middleware

_HOOKS = ("wrap_run", "wrap_model", "wrap_tool")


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
