"""Converts a Python type to a JSON Schema, and a model's JSON to a validated value of that type.

msgspec does the work where it can, because it is small and quick to import. pydantic is loaded for
the types that use its constraints, and for those that msgspec cannot describe, such as a union of
classes.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import is_dataclass
from functools import partial
from pathlib import PurePath
from typing import Any, Literal, is_typeddict

import msgspec

from ...base import needs_extra
from ...codec import TypeHint, Undefined
from ...values import ATOMS, field_names, is_model
from ..errors import ToolError
from ..messages import shortened
from .annotations import uses_pydantic
from .repair import repaired_names, repaired_value
from .unknown_keys import check_unknown_keys

Schema = dict[str, Any]
Converter = Callable[[object], object]
Mode = Literal["validation", "serialization"]

_SCALAR_TYPES = ("string", "integer", "number", "boolean")
_DEFINITIONS = "#/$defs/"
_KEYS_OF_LITERALS = ("default", "const", "enum", "examples")
_KEYS_OF_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs")


class JsonType:
    """A type with its `schema`. Raises `TypeError`, which names `title`, if there is none."""

    def __init__(self, kind: TypeHint, title: str, *, format_1: bool = False) -> None:
        self._format_1 = format_1
        try:
            root, self._convert = _describe(kind, format_1=format_1)
        except (TypeError, NameError) as error:
            raise TypeError(f"{title} cannot be described to a model: {error}") from None
        self.schema = _Inliner(root.pop("$defs", {}), format_1).inline_root(root)
        fields = self.schema.get("properties") or {}
        is_flat = all(each.get("type") in _SCALAR_TYPES for each in fields.values())
        # The arguments of most tools are only scalars, and then no nested object needs a check.
        self._flat_names = fields.keys() if is_flat and is_typeddict(kind) else None

    def repaired(self, data: object) -> Any:
        return data if self._format_1 else repaired_value(data, self.schema)

    def validate(self, data: object) -> Any:
        """Convert JSON data to a value of the type. Raise `ToolError` if it does not fit."""
        try:
            if self._format_1 or self._is_flat(data):
                return self._convert(data)
            value = self._convert(named := repaired_names(data, self.schema))
            check_unknown_keys(named, value, self.schema)
            return _with_defaults(value, set())
        except Exception as error:  # A class's own validator may raise anything.
            if (repaired := self.repaired(data)) != data:
                return self.validate(repaired)
            raise ToolError(f"Invalid arguments: {shortened(str(error), 1000)}") from None

    def _is_flat(self, data: object) -> bool:
        names = self._flat_names
        return names is not None and isinstance(data, dict) and data.keys() <= names


def schema_of_output(kind: TypeHint) -> Schema:
    """Describe the JSON that a value is written as. Raise `TypeError` or `NameError` if unknown.

    It differs from the JSON that is accepted if, for example, a pydantic model computes a field.
    """
    root, _ = _describe(kind, format_1=False, mode="serialization")
    return _Inliner(root.pop("$defs", {}), format_1=False).inline_root(root)


def _describe(
    kind: TypeHint, *, format_1: bool, mode: Mode = "validation"
) -> tuple[Schema, Converter]:
    if format_1 or not uses_pydantic(kind):
        with suppress(TypeError, NameError, NotImplementedError):
            return _describe_with_msgspec(kind, format_1, mode)
    with needs_extra("agents", "this tool or output type"):
        from .pydantic_types import describe_with_pydantic
    return describe_with_pydantic(kind, mode)


def _describe_with_msgspec(kind: TypeHint, format_1: bool, mode: Mode) -> tuple[Schema, Converter]:
    definitions: dict[str, Schema] = {}

    def add_definitions(found: dict[str, Schema]) -> None:
        if not format_1 and any(definitions.get(name, it) != it for name, it in found.items()):
            raise TypeError("two classes have the same name")  # pydantic tells them apart.
        definitions.update(found)

    def describe_class(cls: Any) -> Schema:
        if is_model(cls):
            options = {} if mode == "validation" else {"mode": mode}  # An override may take none.
            schema: Schema = cls.model_json_schema(**options)
            add_definitions(schema.pop("$defs", {}))
            return schema
        if cls is not Undefined and issubclass(cls, PurePath):
            return {"type": "string"}
        raise TypeError(cls)

    root = msgspec.json.schema(kind, schema_hook=describe_class)
    add_definitions(root.get("$defs", {}))
    root["$defs"] = definitions
    # The conversion is not strict, because models often write a number in quotes.
    convert = partial(msgspec.convert, type=kind, strict=False, str_keys=True, dec_hook=_decode)
    return root, convert


def _with_defaults(value: object, seen: set[int]) -> object:
    """Copy the defaults of each dataclass to its instance, as its `__init__` would have done.

    msgspec leaves them on the class, where neither `vars` nor its own encoder finds them.
    """
    if type(value) in ATOMS or id(value) in seen:
        return value
    seen.add(id(value))
    if isinstance(value, dict | list | tuple | set | frozenset):
        parts = [*(value.values() if isinstance(value, dict) else value)]
    else:
        fields = {it: getattr(value, it) for it in field_names(type(value)) if hasattr(value, it)}
        if is_dataclass(value) and hasattr(value, "__dict__"):
            vars(value).update(fields | vars(value))
        parts = [*fields.values()]
    for part in parts:
        _with_defaults(part, seen)
    return value


def _decode(kind: Any, data: object) -> object:
    return kind.model_validate_json(msgspec.json.encode(data)) if is_model(kind) else kind(data)


class _Inliner:
    """Replaces references by their definitions, because small models do not follow references.

    Only the definitions of recursive types remain.
    """

    def __init__(self, definitions: dict[str, Schema], format_1: bool) -> None:
        self._definitions, self._format_1 = definitions, format_1
        self._recursive: list[str] = []

    def inline_root(self, root: Schema) -> Schema:
        schema: Schema = self._inline(root, ())
        for name in self._recursive:  # The list may grow during this loop.
            schema.setdefault("$defs", {})[name] = self._inline(self._definitions[name], (name,))
        return schema

    def _inline(self, part: Any, enclosing: tuple[str, ...]) -> Any:
        if isinstance(part, list):
            return [self._inline(each, enclosing) for each in part]
        if not isinstance(part, dict):
            return part
        if (name := part.get("$ref", "").removeprefix(_DEFINITIONS)) in enclosing:
            self._recursive += [] if name in self._recursive else [name]
        elif name:
            own = {key: value for key, value in part.items() if key != "$ref"}
            return self._inline(self._definitions[name] | own, (*enclosing, name))
        schema = {}
        for key, value in part.items():
            if key in _KEYS_OF_NAMED_SCHEMAS:
                schema[key] = {field: self._inline(it, enclosing) for field, it in value.items()}
            elif key != "title":
                schema[key] = value if key in _KEYS_OF_LITERALS else self._inline(value, enclosing)
        if not self._format_1:
            _make_portable(schema)
        return schema


def _make_portable(schema: Schema) -> None:
    # A discriminator refers to definitions that have been inlined, and not every provider takes
    # `oneOf`, or an array without a schema for its items.
    if schema.pop("discriminator", None) and "oneOf" in schema:
        schema["anyOf"] = schema.pop("oneOf")
    if schema.get("type") == "array" and not isinstance(schema.get("items"), dict):
        schema["items"] = {}


def with_items(schema: Any) -> Any:
    """Return a copy of another program's schema in which every array has `items`."""
    if isinstance(schema, list):
        return [with_items(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    copy: Schema = {}
    for key, value in schema.items():
        if key in (*_KEYS_OF_NAMED_SCHEMAS, "definitions") and isinstance(value, dict):
            copy[key] = {name: with_items(each) for name, each in value.items()}
        else:
            copy[key] = value if key in _KEYS_OF_LITERALS else with_items(value)
    kinds = copy.get("type")
    if "array" in (kinds if isinstance(kinds, list) else [kinds]):
        copy.setdefault("items", {})
    return copy


def parse_json(text: str) -> object:
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise ToolError(f"This is not valid JSON ({error}): {shortened(text, 300)}") from None


def parse_object(text: str) -> dict[str, object]:
    data = parse_json(text) if text.strip() else {}
    if not isinstance(data, dict):
        raise ToolError(f"The arguments must be a JSON object, not {shortened(text, 300)}")
    return data
