"""A form is how one declared type is written as JSON and read back. None of them coerces."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, get_origin

TAG, TAGGED = "$type", "$value"

Json = Any

_JSON_NAMES = {
    type(None): "null",
    bool: "a bool",
    int: "an int",
    float: "a float",
    str: "a str",
}


class Misfit(Exception):
    def __init__(self, text: str, *, of_shape: bool = False) -> None:
        super().__init__(text)
        self.of_shape = of_shape
        self.place = ""
        """The way from the whole value to the part that does not fit, such as `.items[3]`."""


def at(place: str, convert: Callable[[Any], Any], value: Any) -> Any:
    try:
        return convert(value)
    except Misfit as misfit:
        misfit.place = place + misfit.place
        raise


def each(convert: Callable[[Any], Any], items: Any) -> list[Any]:
    done: list[Any] = []
    try:
        for item in items:
            done.append(convert(item))
    except Misfit as misfit:
        misfit.place = f"[{len(done)}]{misfit.place}"
        raise
    return done


def name_of_type(kind: Any) -> str:
    if isinstance(kind, type):
        return "None" if kind is type(None) else kind.__name__
    return str(kind).replace("typing.", "")


class Form:
    """Its errors name types and never values, which may be secret."""

    def __init__(self, kind: Any) -> None:
        self.kind = kind
        self.cls: Any = get_origin(kind) or kind

    @property
    def tag(self) -> str:
        """Tells it from the other members of a union."""
        return name_of_type(self.cls)

    def holds(self, value: object) -> bool:
        return type(value) is self.cls

    def write(self, value: Any) -> Json:
        if not self.holds(value):
            raise self.wrong_value(value)
        return self.to_json(value)

    def to_json(self, value: Any) -> Json:
        raise NotImplementedError

    def read(self, data: Json) -> Any:
        raise NotImplementedError

    def wrong_value(self, value: object) -> Misfit:
        found, wanted = name_of_type(type(value)), name_of_type(self.kind)
        is_subclass = isinstance(self.cls, type) and self.cls in type(value).__mro__[1:]
        hint = f"; declare it as {wanted} | {found}" if is_subclass else ""
        return Misfit(f"is declared as {wanted}, but is of type {found}{hint}")

    def wrong_data(self, data: Json) -> Misfit:
        if isinstance(data, dict):
            found = f"a {data[TAG]}" if TAG in data else "an object"
        else:
            found = _JSON_NAMES.get(type(data), "a list")
        text = f"is declared as {name_of_type(self.kind)}, which cannot be read from {found}"
        return Misfit(text, of_shape=True)


def pack(pairs: list[list[Json]]) -> Json:
    """A JSON object if the keys allow it. Those that begin with `$` are ours."""
    if all(type(key) is str and not key.startswith("$") for key, _ in pairs):
        return dict(pairs)
    return pairs
