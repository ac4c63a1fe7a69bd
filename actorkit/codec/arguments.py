"""The arguments of a stored message."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from ..base import DataError
from .codec import Codec
from .type_codec import Json, name_of_type
from .type_hints import declared

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_ADVICE = ": give the handler a signature that takes it"


def encode_arguments(
    codec: Codec, title: str, method: Callable[..., Any], arguments: Arguments
) -> Json:
    """By the names of the parameters, so that their order may change."""
    args, kwargs = arguments
    if not (args or kwargs):
        return {}
    kinds = _parameter_types(method)
    if not kwargs and len(args) <= len(positional := _positional_names(method)):
        given = list(zip(positional, args, strict=False))  # Binding costs more than all the rest.
    else:
        _, *given = declared(method)[0].bind(None, *args, **kwargs).arguments.items()
    return {name: codec.encode(value, kinds[name], f"{title}: {name}") for name, value in given}


@lru_cache(maxsize=4096)
def _parameter_types(method: Callable[..., Any]) -> dict[str, Any]:
    signature, hints = declared(method)
    return {name: _type_of(parameter, hints) for name, parameter in signature.parameters.items()}


@lru_cache(maxsize=4096)
def _positional_names(method: Callable[..., Any]) -> list[str]:
    _, *parameters = declared(method)[0].parameters.values()
    return [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]


def decode_arguments(codec: Codec, title: str, method: Callable[..., Any], data: Json) -> Arguments:
    signature, hints = declared(method)
    own, *parameters = signature.parameters.values()
    if unknown := [name for name in data if name not in signature.parameters]:
        what = f"{unknown[0]} (stored as {name_of_type(type(data[unknown[0]]))})"
        raise DataError(f"{title} has no parameter {what}. What is stored is kept{_ADVICE}")
    values = {own.name: None}
    for parameter in parameters:
        name, kind = parameter.name, _type_of(parameter, hints)
        if name in data:
            values[name] = codec.decode(data[name], kind, f"{title}: {name}", _ADVICE)
        elif parameter.default is parameter.empty and parameter.kind not in _STARRED:
            raise DataError(
                f"{title}: {name} ({name_of_type(kind)}) has no stored value and no default."
                f" What is stored is kept{_ADVICE}"
            )
    bound = inspect.BoundArguments(signature, values)
    bound.apply_defaults()
    return bound.args[1:], bound.kwargs


_STARRED = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def _type_of(parameter: inspect.Parameter, hints: dict[str, Any]) -> Any:
    kind = hints.get(parameter.name, Any)
    if parameter.kind is parameter.VAR_POSITIONAL:
        return tuple.__class_getitem__((kind, ...))
    return dict.__class_getitem__((str, kind)) if parameter.kind is parameter.VAR_KEYWORD else kind
