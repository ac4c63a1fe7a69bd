"""The arguments of a call: as JSON for a stored message, and as a digest for a recorded call."""

from __future__ import annotations

import inspect
from collections import deque
from collections.abc import Callable
from enum import Enum
from functools import lru_cache, partial
from hashlib import blake2b
from pathlib import PurePath
from typing import Any

import attrs

from ..checkpoints import field_names
from ..copying import is_model, is_record
from ..errors import DataError
from ..log import Log
from ..ref import Ref
from ..table import Table
from .codec import Codec, dumps
from .form import Json, Misfit, name_of_type
from .hints import declared, plain_function
from .records import fields_of
from .scalars import TEXTS
from .values import check_size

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


def title_of(function: Any) -> str:
    """Without the module, which is `__main__` in one run and not in the next."""
    plain = plain_function(function)
    name: str = getattr(plain, "__qualname__", type(plain).__qualname__)
    return name.rpartition("<locals>.")[2]


def named(function: Callable[..., Any], arguments: Arguments) -> Any:
    """Passing an argument by position or by keyword is the same call."""
    try:
        signature = inspect.signature(function)
    except ValueError:  # A built-in.
        return arguments
    return signature.bind(*arguments[0], **arguments[1]).arguments


def digest(title: str, *parts: object) -> str:
    """Equal in every process for equal parts. It keeps arguments, and secrets, out of the store."""
    try:
        check_size(parts, skip_versioned=False)
        text = dumps(_canonical(parts))
    except Misfit as misfit:
        raise DataError(f"{title} {misfit}, so a later run could not recognise it") from None
    return blake2b(text.encode(), digest_size=12).hexdigest()


def outline(function: Any) -> object:
    """A function's name, and those of its bound arguments that are data."""
    bound: list[object] = []
    while isinstance(function, partial):
        for argument in (*function.args, *sorted(function.keywords.items())):
            try:
                bound.append(digest("", argument))
            except DataError:
                bound.append(None)
        function = function.func
    return title_of(function), bound


def _canonical(value: Any) -> Json:
    kind: type = type(value)
    if value is None or kind in (bool, str):
        return value
    if kind in (int, float):
        return [kind.__name__, hex(value) if kind is int else value.hex()]
    if isinstance(value, Enum):
        return [kind.__name__, _canonical(value.value)]
    if kind in TEXTS:
        return [kind.__name__, TEXTS[kind][0](value)]
    if isinstance(value, PurePath | Ref):
        return ["Ref", value.path] if isinstance(value, Ref) else ["Path", str(value)]
    if isinstance(value, list | tuple | deque | Log):
        items = value._plain_items() if isinstance(value, Log) else value
        return ["tuple" if isinstance(value, tuple) else "list", *map(_canonical, items)]
    if isinstance(value, set | frozenset):
        return ["set", *sorted(map(_canonical, value), key=dumps)]
    if isinstance(value, dict | Table):
        pairs = value.items() if isinstance(value, dict) else value._plain_items()
        entries = [(dumps(_canonical(key)), _canonical(item)) for key, item in pairs]
        return ["dict", *sorted(entries, key=lambda entry: entry[0])]
    if is_model(kind):
        return [kind.__name__, _canonical(value.model_dump(exclude_defaults=True, mode="json"))]
    if is_record(kind):
        return [kind.__name__, _canonical(_fields_that_matter(value))]
    if isinstance(value, type):
        return ["class", title_of(value)]
    raise Misfit(f"has a part of type {kind.__name__}, which has no form in JSON")


def _fields_that_matter(record: Any) -> dict[str, Any]:
    """Those at their defaults are left out, so that a new field does not make a call new."""
    fields = {name: getattr(record, name, None) for name in field_names(type(record))}
    for field in fields_of(type(record)):
        default: Any = field.default
        if getattr(default, "factory", None) in (list, dict, set, tuple, Log, Table):
            default = default.factory()
        value = fields[field.name]
        if default is not attrs.NOTHING and type(value) is type(default) and value == default:
            del fields[field.name]
    return fields
