"""Recognising a call or an item in a later run, without storing it."""

from __future__ import annotations

import inspect
from collections import deque
from collections.abc import Callable
from enum import Enum
from functools import lru_cache, partial
from hashlib import blake2b
from pathlib import PurePath
from typing import Any, NamedTuple

import attrs

from ..base import DataError, explicit_name, stored_class_name
from ..values import Address, Log, Table, field_names, is_model, is_record
from .arguments import Arguments
from .codec import dumps
from .measuring import check_size
from .records import EMPTY_FACTORIES, fields_of
from .scalars import TEXTS
from .type_codec import Json, TypeMismatch
from .type_hints import plain_function


class Fingerprint(NamedTuple):
    digest: str
    """Fields at their defaults are left out, so that a new field does not make a call new."""
    defaults: dict[str, str]
    """A digest of each of those, so that a changed default does."""

    def agrees_with(self, earlier_defaults: dict[str, str]) -> bool:
        return all(earlier_defaults.get(name, own) == own for name, own in self.defaults.items())


def fingerprint(title: str, *parts: object) -> Fingerprint:
    """Equal in every process for equal parts. It keeps arguments, and secrets, out of the store."""
    canon = _Canon()
    try:
        check_size(parts, skip_versioned=False)
        return Fingerprint(_hash(canon.of(parts)), canon.defaults)
    except TypeMismatch as mismatch:
        raise DataError(f"{title} {mismatch}, so a later run could not recognise it") from None


def canonical_text(value: object) -> str:
    """The text that a digest of the value is made from."""
    return dumps(_Canon().of(value))


def digest(*parts: object) -> str | None:
    """None for what is not data."""
    try:
        return fingerprint("", *parts).digest
    except DataError:
        return None


def title_of(function: Any) -> str:
    """Without the module, which is `__main__` in one run and not in the next."""
    plain = plain_function(function)
    name: str = getattr(plain, "__qualname__", type(plain).__qualname__)
    return explicit_name(plain) or name.rpartition("<locals>.")[2]


# Only for plain functions: a bound method would keep its actor alive.
_signature_of = lru_cache(maxsize=1024)(inspect.signature)


def named(function: Callable[..., Any], arguments: Arguments) -> Any:
    """Passing an argument by position or by keyword is the same call."""
    try:
        signature = (_signature_of if inspect.isfunction(function) else inspect.signature)(function)
    except ValueError:  # A built-in.
        return arguments
    return signature.bind(*arguments[0], **arguments[1]).arguments


def outline(function: Any) -> tuple[str, list[object]]:
    """A function's name, and those of its bound arguments that are data."""
    bound: list[object] = []
    while isinstance(function, partial):
        bound += map(digest, (*function.args, *sorted(function.keywords.items())))
        function = function.func
    return title_of(function), bound


def likeness(function: Any) -> str | None:
    """Also tells one lambda from another, by what it says and what it has captured."""
    if getattr(function, "__name__", "") != "<lambda>":
        return digest(outline(function))
    code, cells = function.__code__, function.__closure__ or ()
    captured = [cell.cell_contents for cell in cells if "empty" not in repr(cell)]
    parts = (*code.co_consts, *(function.__defaults__ or ()), *captured)
    return digest(code.co_names, [digest(part) for part in parts])


def _hash(canonical: Json) -> str:
    return blake2b(dumps(canonical).encode(), digest_size=12).hexdigest()


class _Canon:
    """Writes a value by its own type, not a declared one, with sets and dicts in a fixed order."""

    def __init__(self) -> None:
        self.defaults: dict[str, str] = {}

    def of(self, value: Any) -> Json:
        kind: type = type(value)
        if value is None or kind in (bool, str):
            return value
        if kind in (int, float):
            return [kind.__name__, hex(value) if kind is int else value.hex()]
        if isinstance(value, Enum):
            return [kind.__name__, self.of(value.value)]
        if kind in TEXTS:
            return [kind.__name__, TEXTS[kind][0](value)]
        if isinstance(value, PurePath | Address):
            return ["Ref", value.path] if isinstance(value, Address) else ["Path", str(value)]
        if isinstance(value, list | tuple | deque | Log):
            items = value._plain_items() if isinstance(value, Log) else value
            return ["tuple" if isinstance(value, tuple) else "list", *map(self.of, items)]
        if isinstance(value, set | frozenset):
            return ["set", *sorted(map(self.of, value), key=dumps)]
        if isinstance(value, dict | Table):
            pairs = value.items() if isinstance(value, dict) else value._plain_items()
            entries = [(dumps(self.of(key)), self.of(item)) for key, item in pairs]
            return ["dict", *sorted(entries, key=lambda entry: entry[0])]
        if kind.__module__.startswith("pydantic") and not is_model(kind):  # A URL, or a secret.
            return [kind.__name__, str(getattr(value, "get_secret_value", lambda: value)())]
        if hasattr(kind, "_actorkit_identity"):
            return [stored_class_name(kind), value._actorkit_identity()]
        if is_record(kind):
            return [stored_class_name(kind), self.of(self._unusual_fields(value))]
        if isinstance(value, type):
            return ["class", title_of(value)]
        raise TypeMismatch(f"has a part of type {kind.__name__}, which has no form in JSON")

    def _unusual_fields(self, record: Any) -> dict[str, Any]:
        kind = type(record)
        fields = {name: getattr(record, name, None) for name in field_names(kind)}
        for name, default in _defaults_of(kind).items():
            if type(fields[name]) is type(default) and fields[name] == default:
                self.defaults[f"{stored_class_name(kind)}.{name}"] = _hash(
                    self.of(fields.pop(name))
                )
        return fields | (getattr(record, "__pydantic_extra__", None) or {})


def _defaults_of(kind: Any) -> dict[str, Any]:
    if is_model(kind):
        fields = kind.__pydantic_fields__.items()
        ways = {name: (field.default, field.default_factory) for name, field in fields}
    else:
        ways = {
            one.name: (one.default, getattr(one.default, "factory", None))
            for one in fields_of(kind)
        }
    return {
        name: factory() if factory in EMPTY_FACTORIES else default
        for name, (default, factory) in ways.items()
        if default is not attrs.NOTHING
    }
