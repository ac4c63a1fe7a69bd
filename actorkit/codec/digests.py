"""Computes digests, by which a later run recognises a call or an item that was not stored."""

from __future__ import annotations

import inspect
from collections import deque
from collections.abc import Callable, Iterable
from enum import Enum
from functools import lru_cache, partial
from hashlib import blake2b
from json.encoder import encode_basestring_ascii
from operator import itemgetter
from pathlib import PurePath
from typing import Any, NamedTuple

import attrs

from ..base import DataError, explicit_name, stored_class_name
from ..values import Address, Log, Table, field_names, is_model, is_record, label_fields
from .arguments import Arguments
from .json_text import dumps
from .mismatch import TypeMismatch
from .records import EMPTY_FACTORIES, fields_of
from .scalars import TEXT_FORMATS
from .traversal import MAX_JSON_BYTES, minimum_size, too_large
from .type_codec import Json
from .type_hints import plain_function


class Fingerprint(NamedTuple):
    digest: str
    """Fields that have their default value are left out, so adding a field keeps the digest."""
    defaults: dict[str, str]
    """A digest of each field that was left out, so that a changed default is still detected."""

    def agrees_with(self, earlier_defaults: dict[str, str]) -> bool:
        return all(earlier_defaults.get(name, own) == own for name, own in self.defaults.items())


def fingerprint(title: str, *parts: object) -> Fingerprint:
    """Return a fingerprint that is the same in every process for equal parts.

    Storing the fingerprint instead of the parts keeps arguments and secrets out of the store.
    """
    writer = _CanonicalWriter()
    try:
        if minimum_size(parts, MAX_JSON_BYTES, _has_identity) > MAX_JSON_BYTES:
            raise too_large()
        return Fingerprint(_hash(writer.write(parts)), writer.defaults)
    except TypeMismatch as mismatch:
        raise DataError(f"{title} {mismatch}, so a later run could not recognise it") from None


def canonical_text(value: object) -> str:
    return dumps(_CanonicalWriter().write(value))


def digest(*parts: object) -> str | None:
    """Return None if a part is not data, such as a connection or a function."""
    try:
        return fingerprint("", *parts).digest
    except DataError:
        return None


def function_name(function: object) -> str:
    """Return a function's name without its module, which may be `__main__` in only some runs."""
    plain = plain_function(function)
    name: str = getattr(plain, "__qualname__", type(plain).__qualname__)
    return explicit_name(plain) or name.rpartition("<locals>.")[2]


# Only plain functions are cached, because a cached bound method would keep its actor alive.
_signature_of = lru_cache(maxsize=1024)(inspect.signature)


def arguments_by_name(function: Callable[..., object], arguments: Arguments) -> Any:
    """Map parameter names to arguments, so that positional and keyword calls look the same."""
    try:
        signature = (_signature_of if inspect.isfunction(function) else inspect.signature)(function)
    except ValueError:  # Some built-in functions have no signature.
        return arguments
    return signature.bind(*arguments[0], **arguments[1]).arguments


def name_and_bound_digests(function: object) -> tuple[str, list[str | None]]:
    """Return a function's name, and a digest of each argument that `partial` has bound."""
    bound: list[str | None] = []
    while isinstance(function, partial):
        bound += map(digest, (*function.args, *sorted(function.keywords.items())))
        function = function.func
    return function_name(function), bound


def digest_of_callable(function: Any) -> str | None:
    """Return a digest of a callable. A lambda is known by its names, constants and captures."""
    if getattr(function, "__name__", "") != "<lambda>":
        return digest(name_and_bound_digests(function))
    code, cells = function.__code__, function.__closure__ or ()
    captured = [cell.cell_contents for cell in cells if "empty" not in repr(cell)]
    parts = (*code.co_consts, *(function.__defaults__ or ()), *captured)
    return digest(code.co_names, [digest(part) for part in parts])


def _has_identity(cls: type) -> bool:
    return hasattr(cls, "_actorkit_identity")


def _hash(canonical: Json) -> str:
    return blake2b(dumps(canonical).encode(), digest_size=12).hexdigest()


class _CanonicalWriter:
    """Writes a value by its actual type, with the items of sets and dicts in a fixed order."""

    def __init__(self) -> None:
        self.defaults: dict[str, str] = {}

    def write(self, value: Any) -> Json:
        cls: type = type(value)
        if cls is str or cls is bool or value is None:
            return value
        if cls is int or cls is float:
            return [cls.__name__, hex(value) if cls is int else value.hex()]
        return _writer_for(cls)(self, value)

    def write_sequence(self, value: Any) -> Json:
        items = value if isinstance(value, (list, tuple, deque)) else value._plain_items()
        return ["tuple" if isinstance(value, tuple) else "list", *map(self.write, items)]

    def write_set(self, value: Iterable[object]) -> Json:
        return ["set", *sorted(map(self.write, value), key=dumps)]

    def write_mapping(self, value: dict[object, object] | Table[object, object]) -> Json:
        pairs = value.items() if isinstance(value, dict) else value._plain_items()
        entries = [(self._text_of(key), self.write(item)) for key, item in pairs]
        return ["dict", *sorted(entries, key=itemgetter(0))]

    def write_record(self, value: object) -> Json:
        return [stored_class_name(type(value)), self.write_mapping(self._non_default_fields(value))]

    def write_other(self, value: Any) -> Json:
        cls: type = type(value)
        if isinstance(value, Enum):
            return [cls.__name__, self.write(value.value)]
        if cls in TEXT_FORMATS:
            return [cls.__name__, TEXT_FORMATS[cls][0](value)]
        if isinstance(value, PurePath | Address):
            return ["Ref", value.path] if isinstance(value, Address) else ["Path", str(value)]
        if _is_pydantic_scalar(cls):
            return [cls.__name__, str(getattr(value, "get_secret_value", lambda: value)())]
        if _has_identity(cls):
            return [stored_class_name(cls), value._actorkit_identity()]
        if isinstance(value, type):
            return ["class", function_name(value)]
        raise TypeMismatch(f"has a part of type {cls.__name__}, which has no form in JSON")

    def _text_of(self, key: object) -> str:
        return encode_basestring_ascii(key) if type(key) is str else dumps(self.write(key))

    def _non_default_fields(self, record: object) -> dict[object, object]:
        cls: type = type(record)
        fields: dict[Any, object] = {it: getattr(record, it, None) for it in _digested_fields(cls)}
        for name, default in _defaults_of(cls).items():
            if name in fields and type(fields[name]) is type(default) and fields[name] == default:
                self.defaults[f"{stored_class_name(cls)}.{name}"] = _hash(
                    self.write(fields.pop(name))
                )
        return fields | (getattr(record, "__pydantic_extra__", None) or {})


@lru_cache(maxsize=4096)
def _writer_for(cls: type) -> Callable[[_CanonicalWriter, Any], Json]:
    if issubclass(cls, Enum | PurePath | Address):
        return _CanonicalWriter.write_other
    if issubclass(cls, list | tuple | deque | Log):
        return _CanonicalWriter.write_sequence
    if issubclass(cls, set | frozenset):
        return _CanonicalWriter.write_set
    if issubclass(cls, dict | Table):
        return _CanonicalWriter.write_mapping
    if is_record(cls) and not (_is_pydantic_scalar(cls) or _has_identity(cls)):
        return _CanonicalWriter.write_record
    return _CanonicalWriter.write_other


def _is_pydantic_scalar(cls: type) -> bool:
    """Whether the class is one of pydantic's own, such as a URL or a secret."""
    return cls.__module__.startswith("pydantic") and not is_model(cls)


@lru_cache(maxsize=4096)
def _digested_fields(cls: type) -> list[str]:
    return [name for name in field_names(cls) if name not in label_fields(cls)]


@lru_cache(maxsize=4096)
def _defaults_of(cls: Any) -> dict[str, object]:
    if is_model(cls):
        fields = cls.__pydantic_fields__.items()
        defaults = {name: (field.default, field.default_factory) for name, field in fields}
    else:
        defaults = {
            field.name: (field.default, getattr(field.default, "factory", None))
            for field in fields_of(cls)
        }
    return {
        name: factory() if factory in EMPTY_FACTORIES else default
        for name, (default, factory) in defaults.items()
        if default is not attrs.NOTHING
    }
