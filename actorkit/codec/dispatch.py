"""Choosing the codec for a declared type, and the codecs of unions, enums, refs and models."""

from __future__ import annotations

import json
import math
from collections import abc, deque
from enum import Enum
from functools import cached_property, lru_cache
from pathlib import Path, PurePath
from types import NoneType, UnionType
from typing import Annotated, Any, Final, ForwardRef, Literal, TypeVar, Union, get_args, get_origin

from ..base import explicit_name
from ..values import Address, Log, Table, is_model, is_record
from .containers import (
    MAPPINGS,
    SEQUENCES,
    MappingCodec,
    Pair,
    SequenceCodec,
    TypedDictCodec,
    VersionedCodec,
)
from .context import codec_context, require_round_trip_check
from .records import RecordCodec
from .scalars import TEXTS, FloatCodec, NativeCodec, TextCodec
from .type_codec import Json, TypeCodec, TypeMismatch, is_written_by_hand, name_of_type, tag_of
from .type_hints import Undefined, substitute

_BUILT_IN = (
    NoneType,
    bool,
    int,
    float,
    str,
    *SEQUENCES,
    *MAPPINGS,
    *TEXTS,
    Path,
    Address,
    Log,
    Table,
)
_BUILT_IN_TAGS = frozenset(explicit_name(each) or name_of_type(each) for each in _BUILT_IN)
# An abstract type stands for the union of those that a value of it usually has.
_ABSTRACT: dict[Any, tuple[Any, ...]] = {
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
def codec_of(kind: Any) -> TypeCodec:
    kind = NoneType if kind is None else kind
    cls, args = get_origin(kind) or kind, get_args(kind)
    if kind in (Any, object, Undefined) or isinstance(kind, TypeVar | ForwardRef | str):
        return _UndeclaredCodec()
    if cls in (Union, UnionType):
        return _UnionCodec(kind, args)
    if cls is Literal:
        return _UnionCodec(kind, ())
    if cls in (Final, Annotated):
        return codec_of(args[0] if args else Any)
    if hasattr(kind, "__supertype__"):  # A NewType.
        return codec_of(kind.__supertype__)
    if hasattr(cls, "__value__"):  # A `type` statement.
        given = dict(zip(cls.__type_params__, args, strict=False))
        return codec_of(substitute(cls.__value__, given))
    if cls in _ABSTRACT:
        return _UnionCodec(kind, tuple(_concrete(each, args) for each in _ABSTRACT[cls]))
    return _codec_of_class(kind, cls) if isinstance(cls, type) else _UnsupportedCodec(kind)


def _codec_of_class(kind: Any, cls: type) -> TypeCodec:
    if cls in (NoneType, bool, int, str):
        return NativeCodec(kind)
    if cls is float:
        return FloatCodec(kind)
    if cls in TEXTS:
        return TextCodec(kind, *TEXTS[cls])
    if issubclass(cls, PurePath):
        return TextCodec(kind, str, cls)
    if issubclass(cls, Enum):
        return _EnumCodec(kind)
    if issubclass(cls, Address):
        return _RefCodec(kind)
    if issubclass(cls, Log | Table):
        return VersionedCodec(kind, codec_of)
    if cls in SEQUENCES or cls is Pair:
        return SequenceCodec(kind, codec_of)
    if cls in MAPPINGS:
        return MappingCodec(kind, codec_of)
    if issubclass(cls, dict) and hasattr(cls, "__required_keys__"):
        return TypedDictCodec(kind, codec_of)
    if is_model(cls):
        return _PydanticCodec(kind)
    if is_record(cls) or (issubclass(cls, tuple) and hasattr(cls, "_fields")):
        return RecordCodec(kind, codec_of, _BUILT_IN_TAGS)
    return _UnsupportedCodec(kind)


def _concrete(cls: Any, args: tuple[Any, ...]) -> Any:
    return cls[(*args, ...) if cls is tuple else args] if args else cls


class _UnsupportedCodec(TypeCodec):
    def write(self, value: Any) -> Json:
        raise TypeMismatch(f"is declared as {name_of_type(self.kind)}, which has no form in JSON")

    def read(self, data: Json) -> Any:
        return self.write(data)


class _UnionCodec(TypeCodec):
    """Also a `Literal`, which is a union of values."""

    def __init__(self, kind: Any, kinds: tuple[Any, ...]) -> None:
        super().__init__(kind)
        self._kinds = kinds

    @cached_property
    def members(self) -> list[TypeCodec]:
        if self.cls is Literal:
            return [_LiteralCodec(value) for value in get_args(self.kind)]
        codecs = [codec_of(kind) for kind in self._kinds]
        return [one for codec in codecs for one in getattr(codec, "members", [codec])]

    @cached_property
    def _by_tag(self) -> dict[str, list[TypeCodec]]:
        tags = {codec.tag for codec in self.members}
        return {tag: [codec for codec in self.members if codec.tag == tag] for tag in tags}

    def write(self, value: Any) -> Json:
        mismatches = []
        for codec in self.members:
            if codec.holds(value):
                if len(self._by_tag[codec.tag]) > 1:
                    require_round_trip_check()
                try:
                    return codec.write(value)
                except TypeMismatch as mismatch:
                    mismatches.append(mismatch)
        raise mismatches[0] if mismatches else self.wrong_value(value)

    def read(self, data: Json) -> Any:
        mismatches = []
        for codec in self._by_tag.get(tag_of(data)) or self._substitutes_for(data):
            try:
                return codec.read(data)
            except TypeMismatch as mismatch:
                mismatches.append(mismatch)
        if not mismatches:
            raise self.wrong_data(data)
        if len(mismatches) > 1 and not mismatches[0].place:
            raise TypeMismatch(f"is declared as {name_of_type(self.kind)}, none of which fits")
        raise mismatches[0]

    def _substitutes_for(self, data: Json) -> list[TypeCodec]:
        """No member has the stored type. Another may take its place, if there is no choice."""
        others = [codec for codec in self.members if codec.cls is not NoneType]
        if is_written_by_hand(data):
            return others
        tag = tag_of(data)
        able = [codec for codec in others if codec.accepts(tag)]
        was_renamed = tag not in _BUILT_IN_TAGS
        return able if len(others if was_renamed else able) == 1 else []


class _UndeclaredCodec(_UnionCodec):
    """Any of the types that need no class of the user's: stored data never names one to import."""

    def __init__(self) -> None:
        super().__init__(Any, _BUILT_IN)

    def write(self, value: Any) -> Json:
        kind = type(value)
        if kind in (str, int, bool, NoneType) or (kind is float and math.isfinite(value)):
            return value
        return codec_of(kind).write(value) if kind in (list, dict) else super().write(value)

    def read(self, data: Json) -> Any:
        return super().read(data) if isinstance(data, list | dict) else data

    def wrong_value(self, value: object) -> TypeMismatch:
        kind: Any = type(value)
        name = name_of_type(kind)
        if kind is object or isinstance(codec_of(kind), _UnsupportedCodec):
            return TypeMismatch(f"is of type {name}, which has no form in JSON")
        return TypeMismatch(
            f"is of type {name}, but is not declared so: annotate it, with a class that can be"
            " found from the top level of the module"
        )


class _LiteralCodec(TypeCodec):
    def __init__(self, value: Any) -> None:
        super().__init__(type(value))
        self._value, self._codec = value, codec_of(self.kind)

    def holds(self, value: object) -> bool:
        return type(value) is self.cls and value == self._value

    def write(self, value: Any) -> Json:
        return self._codec.write(value)

    def read(self, data: Json) -> Any:
        if not self.holds(value := self._codec.read(data)):
            raise TypeMismatch(
                f"is declared as {self._value!r}, but was stored as another {self.tag}"
            )
        return value


class _EnumCodec(TypeCodec):
    def accepts(self, tag: str) -> bool:
        return tag in ("str", "int") or tag not in _BUILT_IN_TAGS

    def to_json(self, value: Enum) -> Json:
        require_round_trip_check()
        return codec_of(Any).write(value.value)

    def from_json(self, data: Json) -> Any:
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


class _RefCodec(TypeCodec):
    def holds(self, value: object) -> bool:
        return isinstance(value, Address)

    def to_json(self, value: Address) -> Json:
        if not codec_context.get().host.owns(value):
            raise TypeMismatch(f"is a ref to {value.path} in another system")
        return value.path

    def from_json(self, data: Json) -> Address:
        if type(data) is not str:
            raise self.wrong_data(data)
        return codec_context.get().host.address_of(data)


class _PydanticCodec(TypeCodec):
    """pydantic knows its own field types best."""

    def accepts(self, tag: str) -> bool:
        return tag == "dict" or tag not in _BUILT_IN_TAGS

    def to_json(self, value: Any) -> Json:
        require_round_trip_check()
        return codec_of(Any).write(self._dump(value))

    def from_json(self, data: Json) -> Any:
        plain = codec_of(Any).read(data)
        try:
            return self._validate(plain, strict=True)
        except ValueError as error:
            first = error.errors()[0]  # type: ignore[attr-defined]
        try:  # After a validator with mode="before", strict means strict Python, not strict JSON.
            value = self._validate(plain, strict=False)
            if json.dumps(self._dump(value)) == json.dumps(plain):
                return value
        except ValueError:
            pass
        mismatch = TypeMismatch(f"does not fit {self.tag}: {first['msg']}")
        mismatch.place = "".join(f".{part}" for part in first["loc"])
        raise mismatch

    def _dump(self, value: Any) -> Json:
        try:
            text = value.model_dump_json(round_trip=True, by_alias=False, warnings="error")
        except ValueError as error:
            raise TypeMismatch(f"is a {self.tag} that pydantic cannot write as JSON") from error
        return json.loads(text)

    def _validate(self, plain: Json, strict: bool) -> Any:
        extra = "allow" if self.cls.model_config.get("extra") == "allow" else "forbid"
        options = {"strict": strict, "extra": extra, "by_alias": False, "by_name": True}
        return self.cls.model_validate_json(json.dumps(plain), **options)
