"""A `TypeCodec` writes the values of one declared type as JSON, and reads them back unchanged.

What JSON cannot show as itself is tagged with its type, so that no later change of a declaration
can make it read as something else.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, get_origin

from ..base import explicit_name
from .context import ENTRIES_KEY, Entries, codec_context

TAG, TAGGED = "$type", "$value"

Json = Any


class TypeMismatch(Exception):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.place = ""
        """The way from the whole value to the part that does not fit, such as `.items[3]`."""


def at(place: str, convert: Callable[[Any], Any], value: Any) -> Any:
    try:
        return convert(value)
    except TypeMismatch as mismatch:
        mismatch.place = place + mismatch.place
        raise


def each(convert: Callable[[Any], Any], items: Any) -> list[Any]:
    done: list[Any] = []
    try:
        for item in items:
            done.append(convert(item))
    except TypeMismatch as mismatch:
        mismatch.place = f"[{len(done)}]{mismatch.place}"
        raise
    return done


def name_of_type(kind: Any) -> str:
    if isinstance(kind, type):
        return "None" if kind is type(None) else kind.__name__
    return str(kind).replace("typing.", "")


def tag_of(data: Json) -> str:
    if isinstance(data, Entries):
        return "Table" if data.of_table else "Log"
    if isinstance(data, dict):
        return str(data["of"] if ENTRIES_KEY in data else data.get(TAG, "dict"))
    return name_of_type(type(data))


class TypeCodec:
    """Its errors name types and never values, which may be secret."""

    def __init__(self, kind: Any) -> None:
        self.kind = kind
        self.cls: Any = get_origin(kind) or kind
        self.tag = explicit_name(self.cls) or name_of_type(self.cls)

    def holds(self, value: object) -> bool:
        return type(value) is self.cls

    def accepts(self, tag: str) -> bool:
        """Whether data of another type can be read as this one, without loss."""
        return False

    def write(self, value: Any) -> Json:
        if not self.holds(value):
            raise self.wrong_value(value)
        data = self.to_json(value)
        return data if type(data) is type(value) else self.tagged(data)

    def flat_text(self, value: Any) -> str | None:
        """A short cut for a record of numbers and text. None sends the value the long way."""
        return None

    def tagged(self, data: Json) -> Json:
        return {TAG: self.tag, TAGGED: data}

    def read(self, data: Json) -> Any:
        if (tag := tag_of(data)) != self.tag and not (
            self.accepts(tag) or is_written_by_hand(data)
        ):
            raise self.wrong_data(data)
        return self.from_json(data.get(TAGGED, data) if isinstance(data, dict) else data)

    def to_json(self, value: Any) -> Json:
        raise NotImplementedError

    def from_json(self, data: Json) -> Any:
        raise NotImplementedError

    def wrong_value(self, value: object) -> TypeMismatch:
        found, wanted = name_of_type(type(value)), name_of_type(self.kind)
        hint = ""
        if found == "defaultdict":
            hint = "; use a dict or a Counter"
        elif isinstance(self.cls, type) and self.cls in type(value).__mro__[1:]:
            hint = f"; declare it as {wanted} | {found}"
        return TypeMismatch(f"is declared as {wanted}, but is of type {found}{hint}")

    def wrong_data(self, data: Json) -> TypeMismatch:
        return TypeMismatch(
            f"is declared as {name_of_type(self.kind)}, but was stored as {tag_of(data)}"
        )


def is_written_by_hand(data: Json) -> bool:
    """An `upgrade` or another process may leave out the tags."""
    return codec_context.get().by_hand and not (isinstance(data, dict) and TAG in data)


def pack(pairs: list[list[Json]]) -> Json:
    """A JSON object if the keys allow it. Those that begin with `$` are ours."""
    if all(type(key) is str and not key.startswith("$") for key, _ in pairs):
        return dict(pairs)
    return pairs
