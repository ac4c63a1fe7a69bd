"""The form of each declared type, and the forms that choose among others."""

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
    MappingForm,
    Pair,
    SequenceForm,
    TypedDictForm,
    VersionedForm,
)
from .context import doubt, surroundings
from .records import RecordForm
from .scalars import TEXTS, Float, Native, Text
from .type_codec import Form, Json, Misfit, is_written_by_hand, name_of_type, tag_of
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
def form_of(kind: Any) -> Form:
    kind = NoneType if kind is None else kind
    cls, args = get_origin(kind) or kind, get_args(kind)
    if kind in (Any, object, Undefined) or isinstance(kind, TypeVar | ForwardRef | str):
        return _Undeclared()
    if cls in (Union, UnionType):
        return _Union(kind, args)
    if cls is Literal:
        return _Union(kind, ())
    if cls in (Final, Annotated):
        return form_of(args[0] if args else Any)
    if hasattr(kind, "__supertype__"):  # A NewType.
        return form_of(kind.__supertype__)
    if hasattr(cls, "__value__"):  # A `type` statement.
        given = dict(zip(cls.__type_params__, args, strict=False))
        return form_of(substitute(cls.__value__, given))
    if cls in _ABSTRACT:
        return _Union(kind, tuple(_concrete(each, args) for each in _ABSTRACT[cls]))
    return _form_of_class(kind, cls) if isinstance(cls, type) else _Unknown(kind)


def _form_of_class(kind: Any, cls: type) -> Form:
    if cls in (NoneType, bool, int, str):
        return Native(kind)
    if cls is float:
        return Float(kind)
    if cls in TEXTS:
        return Text(kind, *TEXTS[cls])
    if issubclass(cls, PurePath):
        return Text(kind, str, cls)
    if issubclass(cls, Enum):
        return _Enum(kind)
    if issubclass(cls, Address):
        return _Ref(kind)
    if issubclass(cls, Log | Table):
        return VersionedForm(kind, form_of)
    if cls in SEQUENCES or cls is Pair:
        return SequenceForm(kind, form_of)
    if cls in MAPPINGS:
        return MappingForm(kind, form_of)
    if issubclass(cls, dict) and hasattr(cls, "__required_keys__"):
        return TypedDictForm(kind, form_of)
    if is_model(cls):
        return _Model(kind)
    if is_record(cls) or (issubclass(cls, tuple) and hasattr(cls, "_fields")):
        return RecordForm(kind, form_of, _BUILT_IN_TAGS)
    return _Unknown(kind)


def _concrete(cls: Any, args: tuple[Any, ...]) -> Any:
    return cls[(*args, ...) if cls is tuple else args] if args else cls


class _Unknown(Form):
    def write(self, value: Any) -> Json:
        raise Misfit(f"is declared as {name_of_type(self.kind)}, which has no form in JSON")

    def read(self, data: Json) -> Any:
        return self.write(data)


class _Union(Form):
    """Also a `Literal`, which is a union of values."""

    def __init__(self, kind: Any, kinds: tuple[Any, ...]) -> None:
        super().__init__(kind)
        self._kinds = kinds

    @cached_property
    def members(self) -> list[Form]:
        if self.cls is Literal:
            return [_Constant(value) for value in get_args(self.kind)]
        forms = [form_of(kind) for kind in self._kinds]
        return [one for form in forms for one in getattr(form, "members", [form])]

    @cached_property
    def _by_tag(self) -> dict[str, list[Form]]:
        tags = {form.tag for form in self.members}
        return {tag: [form for form in self.members if form.tag == tag] for tag in tags}

    def write(self, value: Any) -> Json:
        misfits = []
        for form in self.members:
            if form.holds(value):
                if len(self._by_tag[form.tag]) > 1:
                    doubt()
                try:
                    return form.write(value)
                except Misfit as misfit:
                    misfits.append(misfit)
        raise misfits[0] if misfits else self.wrong_value(value)

    def read(self, data: Json) -> Any:
        misfits = []
        for form in self._by_tag.get(tag_of(data)) or self._stand_in_for(data):
            try:
                return form.read(data)
            except Misfit as misfit:
                misfits.append(misfit)
        if not misfits:
            raise self.wrong_data(data)
        if len(misfits) > 1 and not misfits[0].place:
            raise Misfit(f"is declared as {name_of_type(self.kind)}, none of which fits")
        raise misfits[0]

    def _stand_in_for(self, data: Json) -> list[Form]:
        """No member has the stored type. Another may take its place, if there is no choice."""
        others = [form for form in self.members if form.cls is not NoneType]
        if is_written_by_hand(data):
            return others
        tag = tag_of(data)
        able = [form for form in others if form.accepts(tag)]
        was_renamed = tag not in _BUILT_IN_TAGS
        return able if len(others if was_renamed else able) == 1 else []


class _Undeclared(_Union):
    """Any of the types that need no class of the user's: stored data never names one to import."""

    def __init__(self) -> None:
        super().__init__(Any, _BUILT_IN)

    def write(self, value: Any) -> Json:
        kind = type(value)
        if kind in (str, int, bool, NoneType) or (kind is float and math.isfinite(value)):
            return value
        return form_of(kind).write(value) if kind in (list, dict) else super().write(value)

    def read(self, data: Json) -> Any:
        return super().read(data) if isinstance(data, list | dict) else data

    def wrong_value(self, value: object) -> Misfit:
        kind: Any = type(value)
        name = name_of_type(kind)
        if kind is object or isinstance(form_of(kind), _Unknown):
            return Misfit(f"is of type {name}, which has no form in JSON")
        return Misfit(
            f"is of type {name}, but is not declared so: annotate it, with a class that can be"
            " found from the top level of the module"
        )


class _Constant(Form):
    def __init__(self, value: Any) -> None:
        super().__init__(type(value))
        self._value, self._form = value, form_of(self.kind)

    def holds(self, value: object) -> bool:
        return type(value) is self.cls and value == self._value

    def write(self, value: Any) -> Json:
        return self._form.write(value)

    def read(self, data: Json) -> Any:
        if not self.holds(value := self._form.read(data)):
            raise Misfit(f"is declared as {self._value!r}, but was stored as another {self.tag}")
        return value


class _Enum(Form):
    def accepts(self, tag: str) -> bool:
        return tag in ("str", "int") or tag not in _BUILT_IN_TAGS

    def to_json(self, value: Enum) -> Json:
        doubt()
        return form_of(Any).write(value.value)

    def from_json(self, data: Json) -> Any:
        value = form_of(Any).read(data)
        try:
            member = self.cls(value)
        except ValueError:
            member = None
        if member is None or type(member.value) is not type(value):
            raise Misfit(f"is declared as {self.tag}, which has no member for the stored value")
        return member


class _Ref(Form):
    def holds(self, value: object) -> bool:
        return isinstance(value, Address)

    def to_json(self, value: Address) -> Json:
        if not surroundings.get().host.owns(value):
            raise Misfit(f"is a ref to {value.path} in another system")
        return value.path

    def from_json(self, data: Json) -> Address:
        if type(data) is not str:
            raise self.wrong_data(data)
        return surroundings.get().host.address_of(data)


class _Model(Form):
    """pydantic knows its own field types best."""

    def accepts(self, tag: str) -> bool:
        return tag == "dict" or tag not in _BUILT_IN_TAGS

    def to_json(self, value: Any) -> Json:
        doubt()
        return form_of(Any).write(self._dump(value))

    def from_json(self, data: Json) -> Any:
        plain = form_of(Any).read(data)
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
        misfit = Misfit(f"does not fit {self.tag}: {first['msg']}")
        misfit.place = "".join(f".{part}" for part in first["loc"])
        raise misfit

    def _dump(self, value: Any) -> Json:
        try:
            text = value.model_dump_json(round_trip=True, by_alias=False, warnings="error")
        except ValueError as error:
            raise Misfit(f"is a {self.tag} that pydantic cannot write as JSON") from error
        return json.loads(text)

    def _validate(self, plain: Json, strict: bool) -> Any:
        extra = "allow" if self.cls.model_config.get("extra") == "allow" else "forbid"
        options = {"strict": strict, "extra": extra, "by_alias": False, "by_name": True}
        return self.cls.model_validate_json(json.dumps(plain), **options)
