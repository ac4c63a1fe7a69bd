"""Reading declared types from classes and functions."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable
from functools import lru_cache, partial
from typing import Any, NotRequired, Required, TypeVar, get_args, get_origin, get_type_hints

from ..base import DataError


def hints_of(declaration: Any, extras: bool = False) -> dict[str, Any]:
    """A name that exists only for the type checker counts as `Any`, which refuses to lose data."""
    names = {each.__name__: each for each in getattr(declaration, "__type_params__", ())}
    if isinstance(declaration, type):
        names[declaration.__name__] = declaration
    while True:
        try:
            return get_type_hints(declaration, localns=names, include_extras=extras)
        except NameError as error:
            if error.name is None or error.name in names:
                raise
            names[error.name] = Undefined
        except (TypeError, AttributeError, SyntaxError) as error:
            text = f"the annotations of {declaration.__qualname__} cannot be read: {error}"
            raise DataError(text) from error


class _Anything(type):
    def __getitem__(cls, arguments: object) -> type:
        return cls

    def __getattr__(cls, name: str) -> type:
        if name.startswith("_"):
            raise AttributeError(name)
        return cls


class Undefined(metaclass=_Anything):
    pass


def field_hints(kind: Any) -> dict[str, Any]:
    """The types of a class's fields, with the arguments of `Box[int]` and of its bases put in."""
    cls = get_origin(kind) or kind
    hints = hints_of(cls)
    for base in getattr(cls, "__orig_bases__", ()):
        if getattr(get_origin(base) or base, "__orig_bases__", None):
            own = inspect.get_annotations(cls)
            hints |= {name: hint for name, hint in field_hints(base).items() if name not in own}
    given = dict(zip(getattr(cls, "__parameters__", ()), get_args(kind), strict=False))
    return {name: substitute(hint, given) for name, hint in hints.items()}


def optional_keys(typed_dict: Any) -> set[str]:
    """Its own `__optional_keys__` does not see into annotations that are text."""
    origins = {name: get_origin(hint) for name, hint in hints_of(typed_dict, extras=True).items()}
    optional = {name for name, origin in origins.items() if origin is NotRequired}
    return optional | {
        name for name in typed_dict.__optional_keys__ if origins[name] is not Required
    }


def resolved(hint: Any, cls: type) -> Any:
    """A type from a class's bases, such as `list["Line"]`, as it reads in the class's module."""
    if isinstance(hint, type):
        return hint
    members = {"__annotations__": {"it": hint}, "__module__": cls.__module__}
    return hints_of(type("Holder", (), members))["it"]


def substitute(hint: Any, given: dict[Any, Any]) -> Any:
    if isinstance(hint, TypeVar):
        return given.get(hint, hint)
    if get_origin(hint) is None or not (variables := getattr(hint, "__parameters__", ())):
        return hint
    return hint[tuple(given.get(variable, variable) for variable in variables)]


@lru_cache(maxsize=4096)
def declared(function: Callable[..., Any]) -> tuple[inspect.Signature, dict[str, Any]]:
    return inspect.signature(function), hints_of(function)


def plain_function(function: Any) -> Any:
    """What is behind a tool, a partial, a bound method or a callable object."""
    while not (inspect.isfunction(function) or inspect.isclass(function)):
        inner = function.func if isinstance(function, partial) else None
        inner = inner or getattr(function, "__wrapped__", getattr(function, "__func__", None))
        if inner is None:
            call = type(function).__call__
            return call if inspect.isfunction(call) else function
        function = inner
    return function


def result_type(function: Any) -> Any:
    function = plain_function(function)
    if not inspect.isfunction(function):
        return function if inspect.isclass(function) else Any
    hint = declared(function)[1].get("return", Any)
    origin = get_origin(hint)
    return (
        get_args(hint)[-1] if isinstance(origin, type) and issubclass(origin, Awaitable) else hint
    )


def chunk_type(generator: Callable[..., object]) -> Any:
    return next(iter(get_args(result_type(generator))), Any)
