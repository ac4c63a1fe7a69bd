"""The codec of attrs classes, dataclasses and named tuples. cattrs takes them apart."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable
from functools import cache, cached_property, partial
from json.encoder import encode_basestring_ascii
from typing import TYPE_CHECKING, Annotated, Any

import attrs

from ..values import Log, Table, slots_of
from .context import codec_context, require_round_trip_check
from .measuring import MOST_BYTES, other_attributes
from .type_codec import TAG, Json, TypeCodec, TypeMismatch, at, name_of_type
from .type_hints import field_hints

if TYPE_CHECKING:
    from cattrs import BaseConverter

EMPTY_FACTORIES = (list, dict, set, tuple, Log, Table)

_OPTIONS: dict[str, Any] = {"_cattrs_include_init_false": True, "_cattrs_use_linecache": False}
_BUILDERS = ("__new__", "__init__", "__setattr__", "__getattribute__")
_HOOKS = ("__post_init__", "__attrs_pre_init__", "__attrs_post_init__")


class RecordCodec(TypeCodec):
    def __init__(
        self, kind: Any, codec_of: Callable[[Any], TypeCodec], built_in: frozenset[str]
    ) -> None:
        super().__init__(kind)
        self._codec_of, self._built_in = codec_of, built_in

    def accepts(self, tag: str) -> bool:
        """The class may have been renamed, or have been a dict: its fields will tell."""
        return tag == "dict" or tag not in self._built_in

    def tagged(self, data: Json) -> Json:
        return {TAG: self.tag, **data}

    def flat_text(self, value: Any) -> str | None:
        if type(value) is not self.cls or (kinds := self._flat_types) is None:
            return None
        text = f'{{"{TAG}":"{self.tag}"'
        for name, kind in kinds.items():
            field: Any = getattr(value, name, self)
            if type(field) is not kind:
                return None
            if kind is not str and -(2**63) < field < 2**63:
                text += f',"{name}":{str(field).lower()}'
            elif kind is str and len(field) <= MOST_BYTES and not _may_hold_surrogates(field):
                text += f',"{name}":{encode_basestring_ascii(field)}'
            else:
                return None
        return None if len(getattr(value, "__dict__", ())) > len(kinds) else text + "}"

    @cached_property
    def _flat_types(self) -> dict[str, Any] | None:
        kinds = {field.name: field.type for field in self._fields}
        is_flat = self._is_plain and all(kind in (bool, int, str) for kind in kinds.values())
        is_flat = is_flat and all(
            name.isascii() and name.isidentifier() for name in (self.tag, *kinds)
        )
        # With slots and a dict, its size would not show whether the dict holds anything else.
        return kinds if is_flat and not (self.cls.__dictoffset__ and slots_of(self.cls)) else None

    def to_json(self, value: Any) -> Json:
        if not self._is_plain or other_attributes(value):
            require_round_trip_check()
        try:
            return self._unstructure(value)
        except AttributeError as error:
            raise TypeMismatch(f"has no value for its field {error.name}") from None

    def from_json(self, data: Json) -> Any:
        if not isinstance(data, dict):
            raise self.wrong_data(data)
        data = {name: field for name, field in data.items() if name != TAG}
        if len(data) < len(self._fields) and not self._made_anew <= data.keys():
            codec_context.get().used_a_default_factory = True
        try:
            return self._structure(data, self.cls)
        except TypeMismatch:
            raise
        except Exception as error:
            raise self._explain(data, error) from error

    @cached_property
    def _made_anew(self) -> set[str]:
        factories = {field.name: getattr(field.default, "factory", list) for field in self._fields}
        return {name for name, factory in factories.items() if factory not in EMPTY_FACTORIES}

    def _explain(self, data: dict[str, Json], error: Exception) -> TypeMismatch:
        fields = {field.name: field for field in self._fields}
        problems = [f"{self.tag} has no field {name}" for name in data if name not in fields]
        problems += [
            f"{self.tag}.{name} ({name_of_type(field.type)}) has no stored value and no default"
            for name, field in fields.items()
            if name not in data and field.default is attrs.NOTHING
        ]
        if not problems:
            problems = [f"{self.tag}(...) raises {type(error).__name__}"]
        return TypeMismatch(f"does not fit: {'; '.join(problems)}")

    @cached_property
    def _is_plain(self) -> bool:
        """Building one runs none of the user's code, which might change or refuse a field."""
        cls, fields = self.cls, self._fields
        return (
            all(_is_generated(getattr(cls, name)) for name in _BUILDERS)
            and not any(hasattr(cls, name) for name in _HOOKS)
            and not any(field.converter or field.validator for field in fields)
            and not any(isinstance(getattr(cls, field.name, None), property) for field in fields)
            and len(inspect.signature(cls).parameters) == sum(field.init for field in fields)
        )

    @cached_property
    def _fields(self) -> list[attrs.Attribute[Any]]:
        """Lazy, because a class may refer to itself."""
        hints = field_hints(self.kind)
        return [
            field.evolve(type=hints.get(field.name, field.type or Any))
            for field in fields_of(self.cls)
        ]

    @cached_property
    def _unstructure(self) -> Callable[[Any], Json]:
        from cattrs.gen import make_dict_unstructure_fn_from_attrs

        return make_dict_unstructure_fn_from_attrs(*self._for_cattrs(), **_OPTIONS)

    @cached_property
    def _structure(self) -> Callable[[Json, Any], Any]:
        from cattrs.gen import make_dict_structure_fn_from_attrs

        options: dict[str, Any] = _OPTIONS | {"_cattrs_forbid_extra_keys": True}
        return make_dict_structure_fn_from_attrs(*self._for_cattrs(), **options)

    def _for_cattrs(self) -> tuple[Any, Any, BaseConverter, dict[str, Any]]:
        variables = {each.__name__: Any for each in getattr(self.cls, "__parameters__", ())}
        return [*map(self._with_hooks, self._fields)], self.cls, _converter(), variables

    def _with_hooks(self, field: attrs.Attribute[Any]) -> attrs.Attribute[Any]:
        """The hooks of cattrs would read "false" as True, and 3.9 as 3."""
        from cattrs.gen import override

        place, codec = f".{field.name}", self._codec_of(field.type)
        hooks = override(
            struct_hook=partial(_read_field, place, codec),
            unstruct_hook=partial(at, place, codec.write),
        )
        return field.evolve(type=Annotated[Any, hooks])


@cache
def _converter() -> BaseConverter:
    from cattrs import BaseConverter  # It is slow to import, and only a store needs it.

    return BaseConverter(detailed_validation=False)


def _may_hold_surrogates(text: str) -> bool:
    return not text.isascii() and max(text) >= "\ud800"


def _is_generated(method: Any) -> bool:
    if not inspect.isfunction(method):
        return True
    return method.__code__.co_filename.startswith("<") or method.__module__ == "attr._make"


def _read_field(place: str, codec: TypeCodec, data: Json, kind: object) -> Any:
    return at(place, codec.read, data)


def fields_of(cls: Any) -> tuple[attrs.Attribute[Any], ...]:
    """The fields of any record, as attrs describes its own."""
    if attrs.has(cls):
        found: tuple[attrs.Attribute[Any], ...] = attrs.fields(cls)
        return found
    if not dataclasses.is_dataclass(cls):
        defaults = cls._field_defaults
        return tuple(_field(name, defaults.get(name, attrs.NOTHING)) for name in cls._fields)
    return tuple(_field(one.name, _default(one), one.init) for one in dataclasses.fields(cls))


def _default(field: dataclasses.Field[Any]) -> Any:
    if field.default_factory is not dataclasses.MISSING:
        return attrs.Factory(field.default_factory)
    return attrs.NOTHING if field.default is dataclasses.MISSING else field.default


_TEMPLATE = attrs.fields(attrs.make_class("Template", ["field"]))[0]


def _field(name: str, default: Any, init: bool = True) -> attrs.Attribute[Any]:
    made: attrs.Attribute[Any] = _TEMPLATE.evolve(
        name=name, alias=name, default=default, init=init, kw_only=True
    )
    return made
