"""The base class of the codecs of single types, and the type tags that they write.

JSON has few types. A value of any other type is tagged with the name of its type, as in
`{"$type": "set", "$value": [1, 2]}`. The tag prevents stored data from being misread as another
type after its declaration has changed.
"""

from __future__ import annotations

from functools import cached_property
from typing import Any, get_origin

from ..base import explicit_name
from .context import ENTRIES_KEY, Entries, codec_context
from .mismatch import TypeMismatch
from .type_hints import TypeHint

TAG, TAGGED_VALUE = "$type", "$value"

Json = Any


def name_of_type(hint: TypeHint) -> str:
    if isinstance(hint, type):
        return "None" if hint is type(None) else hint.__name__
    return str(hint).replace("typing.", "")


def tag_of(data: Json) -> str:
    if isinstance(data, Entries):
        return "Table" if data.of_table else "Log"
    if isinstance(data, dict):
        return str(data["of"] if ENTRIES_KEY in data else data.get(TAG, "dict"))
    return name_of_type(type(data))


class TypeCodec:
    """Writes the values of one declared type as JSON, and reads them back unchanged.

    `write` and `read` check the type and handle the tag. A subclass usually implements `to_json`
    and `from_json`, which convert what is inside the tag. Error messages name types and never
    show values, because a value may be secret.
    """

    def __init__(self, hint: TypeHint) -> None:
        self.hint = hint
        self.cls: Any = get_origin(hint) or hint
        self.tag = explicit_name(self.cls) or name_of_type(self.cls)

    @cached_property
    def unchanged_types(self) -> frozenset[type]:
        """The types that `write` and `read` return unchanged, so a container skips the call."""
        return frozenset()

    def can_write(self, value: object) -> bool:
        return type(value) is self.cls

    def can_read(self, other_tag: str) -> bool:
        """Whether data that was stored as another type can be read as this type without loss."""
        return False

    def write(self, value: object) -> Json:
        if not self.can_write(value):
            raise self.wrong_value(value)
        data = self.to_json(value)
        return data if type(data) is type(value) else self.tagged(data)

    def tagged(self, data: Json) -> Json:
        return {TAG: self.tag, TAGGED_VALUE: data}

    def read(self, data: Json) -> object:
        if (tag := tag_of(data)) != self.tag and not (self.can_read(tag) or may_lack_tag(data)):
            raise self.wrong_data(data)
        return self.from_json(data.get(TAGGED_VALUE, data) if isinstance(data, dict) else data)

    # The value has passed `can_write`, so each subclass declares the type that it expects.
    def to_json(self, value: Any) -> Json:
        raise NotImplementedError

    def from_json(self, data: Json) -> object:
        raise NotImplementedError

    def wrong_value(self, value: object) -> TypeMismatch:
        found, wanted = name_of_type(type(value)), name_of_type(self.hint)
        advice = ""
        if found == "defaultdict":
            advice = "; use a dict or a Counter"
        elif isinstance(self.cls, type) and self.cls in type(value).__mro__[1:]:
            advice = f"; declare it as {wanted} | {found}"
        return self.mismatch(f"but is of type {found}{advice}")

    def wrong_data(self, data: Json) -> TypeMismatch:
        return self.mismatch(f"but was stored as {tag_of(data)}")

    def mismatch(self, problem: str) -> TypeMismatch:
        return TypeMismatch(f"is declared as {name_of_type(self.hint)}, {problem}")


def may_lack_tag(data: Json) -> bool:
    """Whether the data has no tag, and comes from a source that is allowed to leave tags out."""
    return codec_context.get().tags_optional and not (isinstance(data, dict) and TAG in data)


def pack_pairs(pairs: list[list[Json]]) -> Json:
    """Return a JSON object if the keys allow it. Keys that begin with `$` are reserved for tags."""
    if all(type(key) is str and not key.startswith("$") for key, _ in pairs):
        return dict(pairs)
    return pairs


REGISTERED_CODECS: dict[type, type[TypeCodec]] = {}
"""The codecs that `codec_of` cannot import, because they use a whole `Codec` themselves."""
