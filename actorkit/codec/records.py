"""The codec of attrs classes, dataclasses and named tuples. It uses cattrs to access the fields."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable
from functools import cache, cached_property, partial
from json.encoder import encode_basestring_ascii
from typing import TYPE_CHECKING, Annotated, Any

import attrs

from ..values import Log, Table, slots_of
from .containers import BUILT_IN_TAGS, ContainerCodec
from .context import codec_context, require_round_trip_check
from .traversal import MAX_JSON_BYTES, extra_attributes
from .type_codec import TAG, Json, TypeCodec, TypeMismatch, convert_at, name_of_type
from .type_hints import TypeHint, field_hints

if TYPE_CHECKING:
    from cattrs import BaseConverter

# These default factories give an equal value every time.
EMPTY_FACTORIES = (list, dict, set, tuple, Log, Table)

_CATTRS_OPTIONS: dict[str, Any] = {
    "_cattrs_include_init_false": True,
    "_cattrs_use_linecache": False,
}
_CONSTRUCTION_METHODS = ("__new__", "__init__", "__setattr__", "__getattribute__")
_INIT_HOOKS = ("__post_init__", "__attrs_pre_init__", "__attrs_post_init__")


class RecordCodec(ContainerCodec):
    def can_read(self, other_tag: str) -> bool:
        # The class may have been renamed, or may have replaced a dict. `from_json` checks it.
        return other_tag == "dict" or other_tag not in BUILT_IN_TAGS

    def tagged(self, data: Json) -> Json:
        return {TAG: self.tag, **data}

    def flat_text(self, value: object) -> str | None:
        if type(value) is not self.cls or (types := self._flat_types) is None:
            return None
        text = f'{{"{TAG}":"{self.tag}"'
        for name, field_type in types.items():
            field: Any = getattr(value, name, self)
            if type(field) is not field_type:
                return None
            if field_type is not str and -(2**63) < field < 2**63:
                text += f',"{name}":{str(field).lower()}'
            elif (
                field_type is str
                and len(field) <= MAX_JSON_BYTES
                and not _may_hold_surrogates(field)
            ):
                text += f',"{name}":{encode_basestring_ascii(field)}'
            else:
                return None
        return None if len(getattr(value, "__dict__", ())) > len(types) else text + "}"

    @cached_property
    def _flat_types(self) -> dict[str, Any] | None:
        """The type of each field, or None if `flat_text` cannot be used for this class."""
        types = {field.name: field.type for field in self._fields}
        is_flat = self._is_plain and all(
            field_type in (bool, int, str) for field_type in types.values()
        )
        is_flat = is_flat and all(
            name.isascii() and name.isidentifier() for name in (self.tag, *types)
        )
        # `flat_text` detects extra attributes by the size of `__dict__`. That does not work if
        # some of the fields are in slots.
        return types if is_flat and not (self.cls.__dictoffset__ and slots_of(self.cls)) else None

    def to_json(self, value: object) -> Json:
        if not self._is_plain or extra_attributes(value):
            require_round_trip_check()
        try:
            return self._unstructure(value)
        except AttributeError as error:
            raise TypeMismatch(f"has no value for its field {error.name}") from None

    def from_json(self, data: Json) -> object:
        if not isinstance(data, dict):
            raise self.wrong_data(data)
        data = {name: field for name, field in data.items() if name != TAG}
        if len(data) < len(self._fields) and not self._fields_with_varying_defaults <= data.keys():
            codec_context.get().used_a_default_factory = True
        try:
            return self._structure(data, self.cls)
        except TypeMismatch:
            raise
        except Exception as error:
            raise self._explain(data, error) from error

    @cached_property
    def _fields_with_varying_defaults(self) -> set[str]:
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
        reason = "; ".join(problems) or f"{self.tag}(...) raises {type(error).__name__}"
        return TypeMismatch(f"does not fit: {reason}")

    @cached_property
    def _is_plain(self) -> bool:
        """Whether construction is free of user code, which might change or refuse a field."""
        cls, fields = self.cls, self._fields
        return (
            all(_is_generated(getattr(cls, name)) for name in _CONSTRUCTION_METHODS)
            and not any(hasattr(cls, name) for name in _INIT_HOOKS)
            and not any(field.converter or field.validator for field in fields)
            and not any(isinstance(getattr(cls, field.name, None), property) for field in fields)
            and len(inspect.signature(cls).parameters) == sum(field.init for field in fields)
        )

    @cached_property
    def _fields(self) -> list[attrs.Attribute[object]]:
        # This is computed on first use, because a class may refer to itself.
        hints = field_hints(self.hint)
        return [
            field.evolve(type=hints.get(field.name, field.type or Any))
            for field in fields_of(self.cls)
        ]

    @cached_property
    def _unstructure(self) -> Callable[[object], Json]:
        from cattrs.gen import make_dict_unstructure_fn_from_attrs

        return make_dict_unstructure_fn_from_attrs(*self._cattrs_arguments(), **_CATTRS_OPTIONS)

    @cached_property
    def _structure(self) -> Callable[[Json, type], object]:
        from cattrs.gen import make_dict_structure_fn_from_attrs

        return make_dict_structure_fn_from_attrs(
            *self._cattrs_arguments(), _cattrs_forbid_extra_keys=True, **_CATTRS_OPTIONS
        )

    def _cattrs_arguments(
        self,
    ) -> tuple[list[attrs.Attribute[object]], type, BaseConverter, dict[str, TypeHint]]:
        variables: dict[str, TypeHint] = {
            each.__name__: Any for each in getattr(self.cls, "__parameters__", ())
        }
        return [*map(self._with_hooks, self._fields)], self.cls, _converter(), variables

    def _with_hooks(self, field: attrs.Attribute[object]) -> attrs.Attribute[object]:
        """Convert the field with our codec. cattrs would read "false" as True, and 3.9 as 3."""
        from cattrs.gen import override

        place, codec = f".{field.name}", self._codec_of(field.type)
        hooks = override(
            struct_hook=partial(_read_field, place, codec),
            unstruct_hook=partial(convert_at, place, codec.write),
        )
        return field.evolve(type=Annotated[Any, hooks])


@cache
def _converter() -> BaseConverter:
    from cattrs import BaseConverter  # cattrs is slow to import, and only a store needs it.

    return BaseConverter(detailed_validation=False)


def _may_hold_surrogates(text: str) -> bool:
    return not text.isascii() and max(text) >= "\ud800"


def _is_generated(method: object) -> bool:
    if not inspect.isfunction(method):
        return True
    return method.__code__.co_filename.startswith("<") or method.__module__ == "attr._make"


def _read_field(place: str, codec: TypeCodec, data: Json, hint: TypeHint) -> object:
    return convert_at(place, codec.read, data)


def fields_of(cls: Any) -> tuple[attrs.Attribute[object], ...]:
    """Describe the fields of an attrs class, dataclass or named tuple as attrs attributes."""
    if attrs.has(cls):
        fields: tuple[attrs.Attribute[object], ...] = attrs.fields(cls)
        return fields
    if not dataclasses.is_dataclass(cls):
        defaults = cls._field_defaults
        return tuple(_field(name, defaults.get(name, attrs.NOTHING)) for name in cls._fields)
    return tuple(_field(each.name, _default(each), each.init) for each in dataclasses.fields(cls))


def _default(field: dataclasses.Field[object]) -> object:
    if field.default_factory is not dataclasses.MISSING:
        return attrs.Factory(field.default_factory)
    return attrs.NOTHING if field.default is dataclasses.MISSING else field.default


_TEMPLATE: attrs.Attribute[object] = attrs.fields(attrs.make_class("Template", ["field"]))[0]


def _field(name: str, default: object, init: bool = True) -> attrs.Attribute[object]:
    return _TEMPLATE.evolve(name=name, alias=name, default=default, init=init, kw_only=True)
