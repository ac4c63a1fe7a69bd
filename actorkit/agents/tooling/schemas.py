"""Converts Python types to JSON Schemas, a model's JSON to validated values, and values to text."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

from ...base import needs_extra
from ...codec import TypeHint, Undefined
from ...values import ATOMS, field_names, is_model
from ..errors import ToolError
from ..messages import shortened

with needs_extra("agents", "actorkit.agents"):
    import msgspec

Schema = dict[str, Any]

_DEFINITIONS = "#/$defs/"
_KEYS_OF_LITERALS = ("default", "const", "enum", "examples")
_KEYS_OF_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs")


def schema_of(kind: TypeHint, title: str) -> Schema:
    """Return the JSON Schema of a type.

    Small models do not follow references, so definitions are inlined unless they are recursive.
    """
    definitions: dict[str, Schema] = {}

    def describe(cls: Any) -> Schema:
        if is_model(cls):
            schema: Schema = cls.model_json_schema()
            definitions.update(schema.pop("$defs", {}))
            return schema
        if cls is Undefined:
            raise TypeError("its annotation names a type that is not at the top of its module")
        if issubclass(cls, PurePath):
            return {"type": "string"}
        raise TypeError(f"{cls.__name__} has no form in JSON")

    try:
        root = msgspec.json.schema(kind, schema_hook=describe)
    except (TypeError, NameError) as error:
        raise TypeError(f"{title} cannot be described to a model: {error}") from None
    definitions.update(root.pop("$defs", {}))
    recursive: list[str] = []
    schema: Schema = _inlined(root, definitions, (), recursive)
    for name in recursive:  # The list may grow during this loop.
        schema.setdefault("$defs", {})[name] = _inlined(
            definitions[name], definitions, (name,), recursive
        )
    return schema


def _inlined(
    part: Any, definitions: dict[str, Schema], enclosing: tuple[str, ...], recursive: list[str]
) -> Any:
    if isinstance(part, list):
        return [_inlined(each, definitions, enclosing, recursive) for each in part]
    if not isinstance(part, dict):
        return part
    if (name := part.get("$ref", "").removeprefix(_DEFINITIONS)) in enclosing:
        recursive += [] if name in recursive else [name]
    elif name:
        merged = definitions[name] | {key: it for key, it in part.items() if key != "$ref"}
        return _inlined(merged, definitions, (*enclosing, name), recursive)
    schema = {}
    for key, value in part.items():
        if key in _KEYS_OF_NAMED_SCHEMAS:
            schema[key] = {
                field: _inlined(each, definitions, enclosing, recursive)
                for field, each in value.items()
            }
        elif key != "title":
            is_literal = key in _KEYS_OF_LITERALS
            schema[key] = (
                value if is_literal else _inlined(value, definitions, enclosing, recursive)
            )
    return schema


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


def validated(data: object, kind: TypeHint) -> Any:
    # The conversion is not strict, because models often write a number in quotes.
    try:
        return msgspec.convert(data, kind, strict=False, str_keys=True, dec_hook=_decode_hook)
    except Exception as error:  # A class's own validator may raise anything.
        raise ToolError(f"Invalid arguments: {shortened(str(error), 1000)}") from None


def _decode_hook(kind: Any, data: object) -> object:
    return kind.model_validate_json(msgspec.json.encode(data)) if is_model(kind) else kind(data)


def rendered(value: object) -> str:
    """Return text unchanged, and any other value as JSON."""
    if isinstance(value, str):
        return value
    try:
        # A set's order differs between processes, and a re-run must write the same text.
        encoder = _SORTING_ENCODER if _contains_set(value) else _ENCODER
        return encoder.encode(value).decode()
    except (TypeError, ValueError, RecursionError):
        return repr(value)


def _encode_hook(value: Any) -> object:
    if is_model(type(value)):
        return value.model_dump()
    if isinstance(value, Mapping):
        return dict(value)
    return list(value) if isinstance(value, Sequence) else str(value)


def _contains_set(value: object) -> bool:
    if type(value) in ATOMS or isinstance(value, set | frozenset):
        return type(value) not in ATOMS
    if isinstance(value, Mapping | list | tuple):
        return any(map(_contains_set, value.values() if isinstance(value, Mapping) else value))
    return any(_contains_set(getattr(value, name, None)) for name in field_names(type(value)))


_ENCODER = msgspec.json.Encoder(enc_hook=_encode_hook)
_SORTING_ENCODER = msgspec.json.Encoder(enc_hook=_encode_hook, order="deterministic")
