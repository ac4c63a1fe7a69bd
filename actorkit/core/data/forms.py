"""The form of each declared type, and those forms that are made of others."""

from __future__ import annotations

import json
from collections import Counter, OrderedDict, abc, deque
from enum import Enum
from functools import cached_property, lru_cache
from pathlib import Path, PurePath
from types import NoneType, UnionType
from typing import Any, Final, ForwardRef, Literal, TypeVar, Union, get_args, get_origin

from ..copying import is_model, is_record
from ..log import Log
from ..ref import Ref
from ..table import Table
from .form import TAG, TAGGED, Form, Json, Misfit, at, each, name_of_type, pack
from .hints import Undefined, field_hints, substitute
from .records import RecordForm
from .scalars import TEXTS, Float, Native, Text
from .surroundings import SHELVED, Entries, doubt, surroundings

_JSON_TYPES = (NoneType, bool, int, float, str, list, dict)
_SEQUENCES = (list, tuple, set, frozenset, deque)
_MAPPINGS = (dict, OrderedDict, Counter)
# An abstract type stands for the union of those that a value of it usually has.
_ABSTRACT: dict[Any, tuple[Any, ...]] = {
    abc.Sequence: (list, tuple),
    abc.MutableSequence: (list, deque),
    abc.Collection: _SEQUENCES,
    abc.Iterable: _SEQUENCES,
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
        return _Literal(kind)
    if cls is Final:
        return form_of(args[0] if args else Any)
    if hasattr(kind, "__supertype__"):  # A NewType.
        return form_of(kind.__supertype__)
    if hasattr(cls, "__value__"):  # A `type` statement.
        return form_of(
            substitute(cls.__value__, dict(zip(cls.__type_params__, args, strict=False)))
        )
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
    if cls is Ref:
        return _Ref(kind)
    if issubclass(cls, Log | Table):
        return _Versioned(kind)
    if cls in _SEQUENCES:
        return _Sequence(kind)
    if cls in _MAPPINGS:
        return _Mapping(kind)
    if issubclass(cls, dict) and hasattr(cls, "__required_keys__"):
        return _TypedDict(kind)
    if is_model(cls):
        return _Model(kind)
    if is_record(cls) or (issubclass(cls, tuple) and hasattr(cls, "_fields")):
        return RecordForm(kind, form_of)
    return _Unknown(kind)


def _concrete(cls: Any, args: tuple[Any, ...]) -> Any:
    return cls[(*args, ...) if cls is tuple else args] if args else cls


def _arguments(kind: Any, count: int) -> tuple[Any, ...]:
    return (*get_args(kind), *[Any] * count)[:count]


class _Unknown(Form):
    def write(self, value: Any) -> Json:
        raise Misfit(f"is declared as {name_of_type(self.kind)}, which has no form in JSON")

    def read(self, data: Json) -> Any:
        return self.write(data)


class _Union(Form):
    """A value that JSON cannot show as itself is tagged, unless only None competes with it."""

    def __init__(self, kind: Any, kinds: tuple[Any, ...]) -> None:
        super().__init__(kind)
        self._kinds = kinds

    @cached_property
    def members(self) -> list[Form]:
        forms = [form_of(kind) for kind in self._kinds]
        flat = [one for form in forms for one in getattr(form, "members", [form])]
        # JSON's own types come first: in `str | Decimal`, untagged text is a str.
        return sorted(flat, key=lambda form: form.cls not in (*_JSON_TYPES, Literal))

    @cached_property
    def _is_optional(self) -> bool:
        return sum(form.cls is not NoneType for form in self.members) == 1

    @cached_property
    def _is_ambiguous(self) -> bool:
        return not (self._is_optional or self.kind is Any)

    def write(self, value: Any) -> Json:
        misfits = []
        for form in self.members:
            if form.holds(value):
                try:
                    return self._tagged(form, value, form.write(value))
                except Misfit as misfit:
                    misfits.append(misfit)
        raise misfits[0] if misfits else self.wrong_value(value)

    def read(self, data: Json) -> Any:
        if isinstance(data, dict) and TAG in data:
            candidates = [form for form in self.members if form.tag == data[TAG]]
            inner = data.get(TAGGED, data)
        else:
            candidates, inner = self._for_untagged(data), data
        misfits = []
        for form in candidates:
            try:
                return form.read(inner)
            except Misfit as misfit:
                misfits.append(misfit)
        # The member that had the right shape has the most to say.
        telling = (misfit for misfit in misfits if misfit.place or not misfit.of_shape)
        raise next(telling, None) or self.wrong_data(data)

    def _for_untagged(self, data: Json) -> list[Form]:
        """Any member may fit data that was written before its field became a union."""
        return sorted(self.members, key=lambda form: form.cls is not type(data))

    def _tagged(self, form: Form, value: Any, data: Json) -> Json:
        if self._is_ambiguous:
            doubt()
        if type(data) is type(value) or self._is_optional:
            return data
        if isinstance(form, RecordForm):
            return {TAG: form.tag, **data}
        return {TAG: form.tag, TAGGED: data}


class _Undeclared(_Union):
    """Any of the types that need no class of the user's: stored data never names one to import."""

    def __init__(self) -> None:
        known = (*_JSON_TYPES, *_SEQUENCES[1:], *_MAPPINGS[1:], *TEXTS, Path, Ref, Log, Table)
        super().__init__(Any, known)

    def write(self, value: Any) -> Json:
        return value if type(value) in (str, int, bool, NoneType) else super().write(value)

    def read(self, data: Json) -> Any:
        return super().read(data) if isinstance(data, list | dict) else data

    def _for_untagged(self, data: Json) -> list[Form]:
        return [form_of(list if isinstance(data, list) else dict)]

    def wrong_value(self, value: object) -> Misfit:
        kind: Any = type(value)
        name = name_of_type(kind)
        if kind is object or isinstance(form_of(kind), _Unknown):
            return Misfit(f"is of type {name}, which has no form in JSON")
        return Misfit(
            f"is of type {name}, but is not declared so: annotate it, with a class that can be"
            " found from the top level of the module"
        )


class _Literal(Form):
    def holds(self, value: object) -> bool:
        return any(type(value) is type(one) and value == one for one in get_args(self.kind))

    def to_json(self, value: Any) -> Json:
        doubt()
        kind: Any = type(value)
        return form_of(kind).write(value)

    def read(self, data: Json) -> Any:
        for value in get_args(self.kind):
            if type(written := self.to_json(value)) is type(data) and written == data:
                return value
        raise self.wrong_data(data)


class _Enum(Form):
    def to_json(self, value: Enum) -> Json:
        doubt()
        return form_of(Any).write(value.value)

    def read(self, data: Json) -> Any:
        value = form_of(Any).read(data)
        try:
            member = self.cls(value)
        except ValueError:
            member = None
        if member is None or type(member.value) is not type(value):
            raise Misfit(f"is declared as {self.tag}, which has no member for the stored value")
        return member


class _Ref(Form):
    def to_json(self, value: Ref[Any]) -> Json:
        if surroundings.get().runtime not in (None, value._runtime):
            raise Misfit(f"is a ref to {value.path} in another system")
        return value.path

    def read(self, data: Json) -> Any:
        if type(data) is not str:
            raise self.wrong_data(data)
        runtime: Any = surroundings.get().runtime
        return Ref(runtime, data)


class _Sequence(Form):
    def __init__(self, kind: Any) -> None:
        super().__init__(kind)
        args = get_args(kind)
        self._fixed = args if self.cls is tuple and args and args[-1] is not ... else None
        (self._item,) = _arguments(kind, 1)

    def to_json(self, value: Any) -> Json:
        if getattr(value, "maxlen", None) is not None:
            raise Misfit("is a deque with a maxlen, which would be lost: use a Log and trim it")
        items = self._convert("write", value)
        if self.cls in (set, frozenset):  # So that equal sets are equal text in every process.
            items.sort(key=json.dumps)
        return items

    def read(self, data: Json) -> Any:
        if not isinstance(data, list):
            raise self.wrong_data(data)
        try:
            value = self.cls(self._convert("read", data))
        except TypeError:
            raise self.wrong_data(data) from None
        if len(value) < len(data):
            raise Misfit(f"is declared as {name_of_type(self.kind)}, but has repeated items")
        return value

    def _convert(self, way: str, items: Any) -> list[Any]:
        if self._fixed is None:
            return each(getattr(form_of(self._item), way), items)
        if len(items) != len(self._fixed):
            raise Misfit(f"is declared as {name_of_type(self.kind)}, but has {len(items)} items")
        kinds = iter(self._fixed)
        return each(lambda item: getattr(form_of(next(kinds)), way)(item), items)


class _Mapping(Form):
    def to_json(self, value: Any) -> Json:
        return pack(self._convert("write", value.items()))

    def read(self, data: Json) -> Any:
        if isinstance(data, dict) and TAG not in data:
            return self.cls(dict(self._convert("read", data.items())))
        if isinstance(data, list) and all(type(one) is list and len(one) == 2 for one in data):
            return self.cls(dict(self._convert("read", data)))
        raise self.wrong_data(data)

    def _convert(self, way: str, pairs: Any) -> list[Any]:
        keys, values = (getattr(form_of(kind), way) for kind in _arguments(self.kind, 2))
        done = []
        for key, value in pairs:
            converted = at(" (a key)", keys, key)
            try:
                done.append([converted, values(value)])
            except Misfit as misfit:
                misfit.place = f"[{key!r:.60}]{misfit.place}"
                raise
        return done


class _TypedDict(_Mapping):
    @cached_property
    def _hints(self) -> dict[str, Any]:
        return field_hints(self.kind)

    def holds(self, value: object) -> bool:
        return type(value) is dict

    def _convert(self, way: str, pairs: Any) -> list[Any]:
        given = dict(pairs)
        if missing := sorted(self.cls.__required_keys__ - given.keys()):
            raise Misfit(f"is declared as {self.tag}, but lacks {missing[0]!r}")
        if unknown := [key for key in given if key not in self._hints]:
            raise Misfit(f"has {unknown[0]!r:.60}, which {self.tag} does not declare")
        return [
            [key, at(f"[{key!r}]", getattr(form_of(self._hints[key]), way), value)]
            for key, value in given.items()
        ]


class _Versioned(Form):
    """Outside a scratchpad, a `Log` is written as a list and a `Table` as a dict."""

    def __init__(self, kind: Any) -> None:
        super().__init__(kind)
        self._generic: Any = Log if issubclass(self.cls, Log) else Table
        if self._generic is Log:
            (self._entry,) = _arguments(kind, 1)
            self._plain = _concrete(list, (self._entry,))
        else:
            self._entry = tuple.__class_getitem__(_arguments(kind, 2))
            self._plain = _concrete(dict, _arguments(kind, 2))

    def to_json(self, value: Any) -> Json:
        if (shelver := surroundings.get().shelver) is not None:
            return shelver.shelve(value, self._entry)
        plain = form_of(self._plain)
        return plain.write(plain.cls(value._plain_items()))

    def read(self, data: Json) -> Any:
        shelver = surroundings.get().shelver
        if shelver is not None and isinstance(data, dict) and SHELVED in data:
            return shelver.original(data)
        items = form_of(self._plain).read(data)
        value = object.__new__(self.cls)
        if isinstance(data, Entries) and data.of_table == (self._generic is Table):
            data.version = value._restore(items, data.places)
        else:
            self._generic.__init__(value, items)
        return value


class _Model(Form):
    """pydantic knows its own field types best."""

    def to_json(self, value: Any) -> Json:
        doubt()
        try:
            text = value.model_dump_json(round_trip=True, by_alias=False, warnings="error")
        except ValueError as error:
            raise Misfit(f"is a {self.tag} that pydantic cannot write as JSON") from error
        return form_of(Any).write(json.loads(text))

    def read(self, data: Json) -> Any:
        extra = "allow" if self.cls.model_config.get("extra") == "allow" else "forbid"
        text = json.dumps(form_of(Any).read(data))
        try:
            return self.cls.model_validate_json(
                text, strict=True, extra=extra, by_alias=False, by_name=True
            )
        except ValueError as error:
            first = error.errors()[0]  # type: ignore[attr-defined]
            misfit = Misfit(f"does not fit {self.tag}: {first['msg']}")
            misfit.place = "".join(f".{part}" for part in first["loc"])
            raise misfit from None
