"""The codec of attrs classes, dataclasses and named tuples.

A function that writes the fields is generated for each declared type. cattrs generates the function
that passes decoded fields to the constructor.
"""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable
from functools import cache, cached_property
from keyword import iskeyword
from typing import TYPE_CHECKING, Annotated, Any

import attrs

from ..values import Immutable, Log, Table
from .containers import BUILT_IN_TAGS, ContainerCodec
from .context import CONTAINER_COST, codec_context
from .mismatch import TypeMismatch, convert_at
from .traversal import extra_attributes
from .type_codec import TAG, TAGGED_VALUE, Json, TypeCodec, name_of_type
from .type_hints import TypeHint, field_hints

if TYPE_CHECKING:
    from cattrs import BaseConverter

# These default factories give an equal value every time.
EMPTY_FACTORIES = (list, dict, set, tuple, Log, Table)

_CONSTRUCTION_METHODS = ("__new__", "__init__", "__setattr__", "__getattribute__")
_INIT_HOOKS = ("__post_init__", "__attrs_pre_init__", "__attrs_post_init__")

_WRITER_START = """
def write_record(value):
    if type(value) is not cls:
        raise wrong_value(value)
    context = codec_context.get()
    context.spend(CONTAINER_COST)
    if {might_change}:
        context.needs_round_trip_check = True
    try:
        place = ""
"""
_WRITER_FIELD = """
        field_{index} = {get}
        if type(field_{index}) not in unchanged_{index}:
            place = {place!r}
            field_{index} = codec_{index}.write(field_{index})
"""
_WRITER_TEXT = """\
        elif type(field_{index}) is str:
            context.allowance -= len(field_{index})
"""
_WRITER_END = """
    except TypeMismatch as mismatch:
        mismatch.place = place + mismatch.place
        raise
    except AttributeError as error:
        raise TypeMismatch(f"has no value for its field {{error.name}}") from None
    return {{{items}}}
"""


class RecordCodec(ContainerCodec):
    def can_read(self, other_tag: str) -> bool:
        # The class may have been renamed, or may have replaced a dict. `from_json` checks it.
        return other_tag == "dict" or other_tag not in BUILT_IN_TAGS

    def write(self, value: object) -> Json:
        # The generated function hides this method from now on, which saves a call. A container
        # that has already looked the method up still calls it for each of its items.
        write = vars(self)["write"] = self._writer
        return write(value)

    @cached_property
    def _writer(self) -> Callable[[object], Json]:
        # This is generated on first use, because a class may refer to itself.
        names: dict[str, Any] = {
            "cls": self.cls,
            "wrong_value": self.wrong_value,
            "fields": frozenset(field.name for field in self._fields),
            "extra_attributes": extra_attributes,
            "codec_context": codec_context,
            "CONTAINER_COST": CONTAINER_COST,
            "TypeMismatch": TypeMismatch,
        }
        might_change = str(not self._is_plain)
        if self.cls.__dictoffset__:
            might_change += " or not fields.issuperset(vars(value)) and extra_attributes(value)"
        source, items = _WRITER_START.format(might_change=might_change), [f"{TAG!r}: {self.tag!r}"]
        for index, field in enumerate(self._fields):
            name, codec = field.name, self._codec_of(field.type)
            names |= {f"codec_{index}": codec, f"unchanged_{index}": codec.unchanged_types}
            is_a_word = name.isidentifier() and not iskeyword(name)
            get = f"value.{name}" if is_a_word else f"getattr(value, {name!r})"
            source += _WRITER_FIELD.format(index=index, get=get, place=f".{name}")
            if str in codec.unchanged_types:
                source += _WRITER_TEXT.format(index=index)
            items.append(f"{name!r}: field_{index}")
        source += _WRITER_END.format(items=", ".join(items))
        exec(compile(source, f"<actorkit: write {self.tag}>", "exec"), names)
        writer: Callable[[object], Json] = names["write_record"]
        return writer

    def read(self, data: Json) -> object:
        if type(data) is dict and data.get(TAG) == self.tag and TAGGED_VALUE not in data:
            return self.from_json(data)
        return super().read(data)

    def from_json(self, data: Json) -> object:
        if not isinstance(data, dict):
            raise self.wrong_data(data)
        data = data.copy()
        data.pop(TAG, None)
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
        if issubclass(cls, Immutable) and cls.__module__.startswith("actorkit."):
            return True  # Its converters leave a value alone that they have converted before.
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
    def _structure(self) -> Callable[[Json, type], object]:
        from cattrs.gen import make_dict_structure_fn_from_attrs

        variables: dict[str, TypeHint] = {
            each.__name__: Any for each in getattr(self.cls, "__parameters__", ())
        }
        return make_dict_structure_fn_from_attrs(
            [*map(self._with_hook, self._fields)],
            self.cls,
            _converter(),
            variables,
            _cattrs_forbid_extra_keys=True,
            _cattrs_include_init_false=True,
            _cattrs_use_linecache=False,
        )

    def _with_hook(self, field: attrs.Attribute[object]) -> attrs.Attribute[object]:
        """Convert the field with our codec. cattrs would read "false" as True, and 3.9 as 3."""
        from cattrs.gen import override

        hook = _field_reader(f".{field.name}", self._codec_of(field.type))
        return field.evolve(type=Annotated[Any, override(struct_hook=hook)])


@cache
def _converter() -> BaseConverter:
    from cattrs import BaseConverter  # cattrs is slow to import, and only a store needs it.

    return BaseConverter(detailed_validation=False)


def _is_generated(method: object) -> bool:
    if not inspect.isfunction(method):
        return True
    return method.__code__.co_filename.startswith("<") or method.__module__ == "attr._make"


def _field_reader(place: str, codec: TypeCodec) -> Callable[[Json, TypeHint], object]:
    unchanged_types = codec.unchanged_types

    def read_field(data: Json, hint: TypeHint) -> object:
        return data if type(data) in unchanged_types else convert_at(place, codec.read, data)

    return read_field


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
