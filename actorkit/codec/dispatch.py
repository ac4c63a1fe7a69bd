"""Chooses the codec for a declared type.

The codecs of unions, literals, enums and pydantic models are here too, as they call `codec_of`.
"""

from __future__ import annotations

import json
import math
from collections import abc, deque
from contextlib import suppress
from enum import Enum
from functools import cached_property, lru_cache
from pathlib import PurePath
from types import GenericAlias, NoneType, UnionType
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    Final,
    ForwardRef,
    Literal,
    TypeVar,
    Union,
    get_args,
    get_origin,
)

from ..values import Address, Blob, Log, Table, is_model, is_record
from .containers import (
    BUILT_IN,
    BUILT_IN_TAGS,
    MAPPINGS,
    SEQUENCES,
    MappingCodec,
    Pair,
    SequenceCodec,
    TypedDictCodec,
)
from .context import codec_context, require_round_trip_check
from .mismatch import TypeMismatch
from .records import RecordCodec
from .scalars import TEXT_FORMATS, BlobCodec, FloatCodec, NativeCodec, RefCodec, TextCodec
from .type_codec import (
    REGISTERED_CODECS,
    Json,
    TypeCodec,
    may_lack_tag,
    name_of_type,
    tag_of,
)
from .type_hints import TypeHint, Undefined, substitute
from .versioned import VersionedCodec

if TYPE_CHECKING:
    from pydantic import BaseModel

# An abstract type is treated as the union of its usual concrete types.
_ABSTRACT: dict[type, tuple[type, ...]] = {
    abc.Sequence: (list, tuple),
    abc.MutableSequence: (list, deque),
    abc.Collection: SEQUENCES,
    abc.Iterable: SEQUENCES,
    abc.Set: (frozenset, set),
    abc.MutableSet: (set,),
    abc.Mapping: (dict,),
    abc.MutableMapping: (dict,),
}


@lru_cache(maxsize=4096)
def codec_of(hint: Any) -> TypeCodec:
    hint = NoneType if hint is None else hint
    cls, args = get_origin(hint) or hint, get_args(hint)
    if hint in (Any, object, Undefined) or isinstance(hint, TypeVar | ForwardRef | str):
        return _UndeclaredCodec()
    if cls in (Union, UnionType):
        return _UnionCodec(hint, args)
    if cls is Literal:
        return _UnionCodec(hint, ())
    if cls in (Final, Annotated):
        return codec_of(args[0] if args else Any)
    if hasattr(hint, "__supertype__"):  # A NewType.
        return codec_of(hint.__supertype__)
    if hasattr(cls, "__value__"):  # A `type` statement.
        arguments = dict(zip(cls.__type_params__, args, strict=False))
        return codec_of(substitute(cls.__value__, arguments))
    if cls in _ABSTRACT:
        return _UnionCodec(hint, tuple(_with_arguments(each, args) for each in _ABSTRACT[cls]))
    return _codec_of_class(hint, cls) if isinstance(cls, type) else _UnsupportedCodec(hint)


def _codec_of_class(hint: TypeHint, cls: type) -> TypeCodec:
    if cls in (NoneType, bool, int, str):
        return NativeCodec(hint)
    if cls is float:
        return FloatCodec(hint)
    if cls in REGISTERED_CODECS:
        return REGISTERED_CODECS[cls](hint)
    if cls in TEXT_FORMATS or issubclass(cls, PurePath):
        return TextCodec(hint)
    if issubclass(cls, Enum):
        return _EnumCodec(hint)
    if cls is Blob:
        return BlobCodec(hint)
    if issubclass(cls, Address):
        return RefCodec(hint)
    if issubclass(cls, Log | Table):
        return VersionedCodec(hint, codec_of)
    if cls in SEQUENCES or cls is Pair:
        return SequenceCodec(hint, codec_of)
    if cls in MAPPINGS:
        return MappingCodec(hint, codec_of)
    if issubclass(cls, dict) and hasattr(cls, "__required_keys__"):
        return TypedDictCodec(hint, codec_of)
    if is_model(cls):
        return _PydanticCodec(hint)
    if is_record(cls) or (issubclass(cls, tuple) and hasattr(cls, "_fields")):
        return RecordCodec(hint, codec_of)
    return _UnsupportedCodec(hint)


def _with_arguments(cls: type, args: tuple[TypeHint, ...]) -> TypeHint:
    return GenericAlias(cls, (*args, ...) if cls is tuple else args) if args else cls


class _UnsupportedCodec(TypeCodec):
    def write(self, value: object) -> Json:
        raise self.mismatch("which has no form in JSON")

    def read(self, data: Json) -> object:
        return self.write(data)


class _UnionCodec(TypeCodec):
    """The codec of a union. A `Literal` is handled as a union of single values."""

    def __init__(self, hint: TypeHint, member_hints: tuple[Any, ...]) -> None:
        super().__init__(hint)
        self._member_hints = member_hints

    @cached_property
    def members(self) -> list[TypeCodec]:
        if self.cls is Literal:
            return [_LiteralCodec(value) for value in get_args(self.hint)]
        codecs = [codec_of(hint) for hint in self._member_hints]
        return [member for codec in codecs for member in getattr(codec, "members", [codec])]

    @cached_property
    def _by_tag(self) -> dict[str, list[TypeCodec]]:
        tags = {codec.tag for codec in self.members}
        return {tag: [codec for codec in self.members if codec.tag == tag] for tag in tags}

    @cached_property
    def unchanged_types(self) -> frozenset[type]:
        return frozenset().union(*(codec.unchanged_types for codec in self.members))

    @cached_property
    def _ambiguous_tags(self) -> set[str]:
        """The tags of data that one member might write and another member might read."""
        return {
            tag
            for tag, codecs in self._by_tag.items()
            if len(codecs) > 1 and not all(codec.cls in (bool, int, str) for codec in codecs)
        }

    def write(self, value: object) -> Json:
        mismatches = []
        for codec in self.members:
            if codec.can_write(value):
                if codec.tag in self._ambiguous_tags:
                    require_round_trip_check()
                try:
                    return codec.write(value)
                except TypeMismatch as mismatch:
                    mismatches.append(mismatch)
        raise mismatches[0] if mismatches else self.wrong_value(value)

    def read(self, data: Json) -> object:
        mismatches = []
        for codec in self._by_tag.get(tag_of(data)) or self._substitutes_for(data):
            try:
                return codec.read(data)
            except TypeMismatch as mismatch:
                mismatches.append(mismatch)
        if not mismatches:
            raise self.wrong_data(data)
        if len(mismatches) > 1 and not mismatches[0].place:
            raise self.mismatch("none of which fits")
        raise mismatches[0]

    def _substitutes_for(self, data: Json) -> list[TypeCodec]:
        """Return the members to try when no member has the stored tag.

        Unless the data may lack its tag, another member is used only if it is the sole candidate.
        """
        others = [codec for codec in self.members if codec.cls is not NoneType]
        if may_lack_tag(data):
            return others
        tag = tag_of(data)
        compatible = [codec for codec in others if codec.can_read(tag)]
        was_renamed = tag not in BUILT_IN_TAGS
        return compatible if len(others if was_renamed else compatible) == 1 else []


class _UndeclaredCodec(_UnionCodec):
    """The codec of `Any`, which allows only the built-in types.

    Other classes would have to be imported by a stored name, and decoding never imports anything.
    """

    def __init__(self) -> None:
        super().__init__(Any, BUILT_IN)

    def write(self, value: Any) -> Json:
        cls = type(value)
        if cls in (int, bool, NoneType) or (cls is float and math.isfinite(value)):
            return value
        return codec_of(cls).write(value) if cls in (str, list, dict) else super().write(value)

    def read(self, data: Json) -> object:
        return super().read(data) if isinstance(data, list | dict) else data

    def wrong_value(self, value: object) -> TypeMismatch:
        cls: type = type(value)
        name = name_of_type(cls)
        if cls is object or isinstance(codec_of(cls), _UnsupportedCodec):
            return TypeMismatch(f"is of type {name}, which has no form in JSON")
        return TypeMismatch(
            f"is of type {name}, but is not declared so: annotate it, with a class that can be"
            " found from the top level of the module"
        )


class _LiteralCodec(TypeCodec):
    def __init__(self, value: object) -> None:
        super().__init__(type(value))
        self._value, self._codec = value, codec_of(self.cls)

    def can_write(self, value: object) -> bool:
        return type(value) is self.cls and value == self._value

    def write(self, value: object) -> Json:
        return self._codec.write(value)

    def read(self, data: Json) -> object:
        if not self.can_write(value := self._codec.read(data)):
            raise TypeMismatch(
                f"is declared as {self._value!r}, but was stored as another {self.tag}"
            )
        return value


class _EnumCodec(TypeCodec):
    def can_read(self, other_tag: str) -> bool:
        return other_tag in ("str", "int") or other_tag not in BUILT_IN_TAGS

    def to_json(self, value: Enum) -> Json:
        is_plain = type(value.value) in (int, str) and self._members.get(value.value) is value
        if not is_plain:
            require_round_trip_check()
        return codec_of(Any).write(value.value)

    @cached_property
    def _members(self) -> dict[object, Enum]:
        return {each.value: each for each in self.cls if type(each.value) in (int, str)}

    def from_json(self, data: Json) -> object:
        value = codec_of(Any).read(data)
        try:
            member = self.cls(value)
        except ValueError:
            member = None
        if member is None or type(member.value) is not type(value):
            raise TypeMismatch(
                f"is declared as {self.tag}, which has no member for the stored value"
            )
        return member


class _PydanticCodec(TypeCodec):
    """The codec of a pydantic model. It leaves the conversion of the fields to pydantic."""

    cls: type[BaseModel]

    def can_read(self, other_tag: str) -> bool:
        return other_tag == "dict" or other_tag not in BUILT_IN_TAGS

    def to_json(self, value: BaseModel) -> Json:
        require_round_trip_check()
        codec_context.get().measure()  # pydantic would expand shared parts without a limit.
        return codec_of(Any).write(self._dump(value))

    def from_json(self, data: Json) -> BaseModel:
        plain = codec_of(Any).read(data)
        try:
            return self._validate(plain, strict=True)
        except ValueError as error:
            first = error.errors()[0]  # type: ignore[attr-defined]
        # After a validator with mode="before", pydantic applies its strict rules for Python
        # objects, which refuse valid JSON. Accept a lax result if it dumps to the same JSON.
        with suppress(ValueError):
            value = self._validate(plain, strict=False)
            if json.dumps(self._dump(value)) == json.dumps(plain):
                return value
        place = "".join(f".{part}" for part in first["loc"])
        raise TypeMismatch(f"does not fit {self.tag}: {first['msg']}", place)

    def _dump(self, value: BaseModel) -> Json:
        try:
            text = value.model_dump_json(round_trip=True, by_alias=False, warnings="error")
        except ValueError as error:
            raise TypeMismatch(f"is a {self.tag} that pydantic cannot write as JSON") from error
        return json.loads(text)

    def _validate(self, plain: Json, strict: bool) -> BaseModel:
        return self.cls.model_validate_json(
            json.dumps(plain),
            strict=strict,
            extra="allow" if self.cls.model_config.get("extra") == "allow" else "forbid",
            by_alias=False,
            by_name=True,
        )
