"""Errors as JSON. Reading one imports nothing, and runs no `__init__`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ..base import DataError, stored_error_name
from .codec import Codec
from .type_codec import Json

_MOST_TEXT = 100_000
_MOST_LINKS = 4
_MOST_MEMBERS = 20
_OS_FIELDS = ("errno", "strerror", "filename", "filename2")


def encode_error(codec: Codec, error: BaseException, links: int = _MOST_LINKS) -> Json:
    """Its type's name and its text, and whichever arguments and attributes can be stored."""
    module, class_name = stored_error_name(type(error))
    data: dict[str, Json] = {
        "type": class_name,
        "module": module,
        "text": codec.masked(_text_of(error))[:_MOST_TEXT],
    }
    fields = {"args": error.args, **vars(error)}
    if isinstance(error, OSError):
        fields |= {name: it for name in _OS_FIELDS if (it := getattr(error, name)) is not None}
    for name, value in fields.items():
        with suppress(DataError):
            data.setdefault("fields", {})[name] = codec.encode(value, Any, name)
    if links and error.__cause__ is not None:
        data["cause"] = encode_error(codec, error.__cause__, links - 1)
    if links and isinstance(error, BaseExceptionGroup):
        data["message"] = codec.masked(error.message)
        members = error.exceptions[:_MOST_MEMBERS]
        data["members"] = [encode_error(codec, member, links - 1) for member in members]
    return data


def decode_error(codec: Codec, data: Json, declared: tuple[type[Exception], ...] = ()) -> Exception:
    """An error whose class is gone gets a plain one with the same name."""
    error: Exception
    if "members" in data:
        members = [decode_error(codec, member, declared) for member in data["members"]]
        error = ExceptionGroup(data["message"], members)
    else:
        kind = _find(data["module"], data["type"], declared)
        try:
            error = _rebuild(codec, kind, data)
        except Exception:  # Its class has a constructor or fields that will not be bypassed.
            error = _rebuild(codec, _substitute_class(data, Exception), data)
    if "cause" in data:
        object.__setattr__(error, "__cause__", decode_error(codec, data["cause"]))
    return error


def _rebuild(codec: Codec, kind: type[Exception] | None, data: Json) -> Exception:
    kind = kind or _substitute_class(data, Exception)
    error = kind.__new__(kind)
    error.args = (data["text"],)
    for name, field in data.get("fields", {}).items():
        if name == "args" or name in _OS_FIELDS:
            object.__setattr__(error, name, codec.decode(field, Any, name))
        else:
            vars(error)[name] = codec.decode(field, Any, name)
    if _text_of(error) != data["text"]:
        return _rebuild(codec, _substitute_class(data, kind), data)
    return error


def _substitute_class(data: Json, base: type[Exception]) -> type[Exception]:
    members = {"__module__": data["module"], "__qualname__": data["type"], "_stand_in": True}
    text = data["text"]
    return type(data["type"].rpartition(".")[2], (base,), members | {"__str__": lambda _: text})


def _find(module: str, name: str, declared: tuple[type[Exception], ...]) -> type[Exception] | None:
    """A declared class may have moved to another module. Any other must be where it was."""
    short = name.rpartition(".")[2]
    moved = [kind for base in declared for kind in _with_subclasses(base) if kind.__name__ == short]
    exact = [
        kind
        for kind in moved or _with_subclasses(Exception)
        if stored_error_name(kind) == (module, name)
    ]
    return exact[-1] if exact else next(iter(moved), None)


def _with_subclasses(kind: type[Exception]) -> Iterator[type[Exception]]:
    if not hasattr(kind, "_stand_in"):
        yield kind
        for subclass in kind.__subclasses__():
            yield from _with_subclasses(subclass)


def _text_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return f"<{type(error).__name__} whose text cannot be shown>"
