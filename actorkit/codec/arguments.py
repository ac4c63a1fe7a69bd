"""Converts the arguments of a handler call to and from JSON, so that a message can be stored."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from functools import lru_cache
from types import GenericAlias
from typing import Any

from ..base import DataError
from .codec import Codec
from .type_codec import Json, name_of_type
from .type_hints import TypeHint, signature_and_hints

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_ADVICE = ": give the handler a signature that takes it"
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def encode_arguments(
    codec: Codec, title: str, method: Callable[..., object], arguments: Arguments
) -> Json:
    """Store each argument under its parameter's name, so that parameters can be reordered."""
    args, kwargs = arguments
    if not (args or kwargs):
        return {}
    given: Iterable[tuple[str, object]]
    if not kwargs and len(args) <= len(positional := _positional_names(method)):
        # `Signature.bind` would cost more than the rest of this function.
        given = zip(positional, args, strict=False)
    else:
        _, *given = signature_and_hints(method)[0].bind(None, *args, **kwargs).arguments.items()
    hints, data = _parameter_hints(method), {}
    for name, value in given:
        data[name] = codec.encode(value, hints[name], f"{title}: {name}")
    return data


def decode_arguments(
    codec: Codec, title: str, method: Callable[..., object], data: Json
) -> Arguments:
    signature, hints = signature_and_hints(method)[0], _parameter_hints(method)
    self_parameter, *parameters = signature.parameters.values()
    if unknown := [name for name in data if name not in signature.parameters]:
        what = f"{unknown[0]} (stored as {name_of_type(type(data[unknown[0]]))})"
        raise DataError(f"{title} has no parameter {what}. What is stored is kept{_ADVICE}")
    values = {self_parameter.name: None}
    for parameter in parameters:
        if (name := parameter.name) in data:
            values[name] = codec.decode(data[name], hints[name], f"{title}: {name}", _ADVICE)
        elif parameter.default is parameter.empty and parameter.kind not in _VARIADIC:
            raise DataError(
                f"{title}: {name} ({name_of_type(hints[name])}) has no stored value and no default."
                f" What is stored is kept{_ADVICE}"
            )
    bound = inspect.BoundArguments(signature, values)
    bound.apply_defaults()
    return bound.args[1:], bound.kwargs


@lru_cache(maxsize=4096)
def _parameter_hints(method: Callable[..., object]) -> dict[str, TypeHint]:
    signature, hints = signature_and_hints(method)
    return {
        name: _hint_of(parameter, hints.get(name, Any))
        for name, parameter in signature.parameters.items()
    }


def _hint_of(parameter: inspect.Parameter, annotation: TypeHint) -> TypeHint:
    if parameter.kind is parameter.VAR_POSITIONAL:
        return GenericAlias(tuple, (annotation, ...))
    if parameter.kind is parameter.VAR_KEYWORD:
        return GenericAlias(dict, (str, annotation))
    return annotation


@lru_cache(maxsize=4096)
def _positional_names(method: Callable[..., object]) -> list[str]:
    _, *parameters = signature_and_hints(method)[0].parameters.values()
    return [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
