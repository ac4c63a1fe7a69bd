"""Repairs a model's arguments where they are slightly wrong, and have only one reading.

Whatever is ambiguous or incomplete is left as it is, so that validation reports it to the model.
"""

from __future__ import annotations

import ast
import io
import json
import re
import tokenize
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import pairwise
from typing import Any

import msgspec

_MAX_CHARACTERS = 200_000
_MAX_DEPTH = 20
_CODE_FENCE = re.compile(r"```(?:json)?(.*)```", re.DOTALL)
# Python gives other escapes a meaning that JSON does not have, or none at all.
_UNCOMMON_ESCAPE = re.compile(r"\\[^\\'\"nrt]")
# Any other key around the arguments may change their meaning, as "exclude" does.
_WRAPPER_KEY = re.compile(
    r"arg(ument)?s|kwargs|param(eter)?s|properties|input|output|result|data|(final_)?answer"
)
# Such text may be several items, a record, or no item at all.
_NOT_ONE_ITEM = re.compile(r"[,;\n\[{]|^\s*(null|none)?\s*$", re.IGNORECASE)
_MAX_SYMBOL_LENGTH = 3
_CONSTANTS = {"true": True, "false": False, "null": None}
_JSON_TYPES = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
    type(None): "null",
}

_Schema = Mapping[str, Any]


def repaired_json(text: str) -> str:
    """Return the text of a call's arguments as a valid JSON object, if it clearly means one."""
    if len(text) <= _MAX_CHARACTERS and not _is_an_object(text):
        with suppress(ValueError):
            data = _read(text)
            data = _read(data) if isinstance(data, str) else data  # It was encoded twice.
            if isinstance(data, dict) or data is None:
                return json.dumps(data or {}, ensure_ascii=False)
    return text


def _is_an_object(text: str) -> bool:
    for decode in (msgspec.json.decode, json.loads):  # The second is slower, but accepts NaN.
        try:
            return isinstance(decode(text), dict)
        except (ValueError, RecursionError, msgspec.DecodeError):
            pass
    return False


def _read(text: str) -> object:
    """Read JSON that may have a code fence, trailing commas or Python's spellings."""
    text = fenced[1].strip() if (fenced := _CODE_FENCE.fullmatch(text.strip())) else text.strip()
    with suppress(ValueError, RecursionError):
        return json.loads(text, strict=False)
    if len(text) > _MAX_CHARACTERS or _UNCOMMON_ESCAPE.search(text.replace("\\\\", "")):
        raise ValueError(text)
    try:
        value = ast.literal_eval(_JsonConstants().visit(ast.parse(text, mode="eval")))
        if _has_adjacent_strings(text):
            raise ValueError(text)
        return json.loads(json.dumps(value))
    except (SyntaxError, TypeError, RecursionError, MemoryError, tokenize.TokenError) as error:
        raise ValueError(text) from error


def _has_adjacent_strings(text: str) -> bool:
    """Python joins such strings, but the model has probably left out a comma."""
    tokens = tokenize.generate_tokens(io.StringIO(text).readline)
    kinds = (it.type for it in tokens if it.type not in (tokenize.NL, tokenize.COMMENT))
    return (tokenize.STRING, tokenize.STRING) in pairwise(kinds)


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_CONSTANTS[node.id]) if node.id in _CONSTANTS else node


def repaired_value(data: object, schema: _Schema) -> object:
    """Return the data, changed as little as is needed to have the shape of the JSON Schema."""
    return _Repairer(schema.get("$defs", {})).repair(data, schema, _MAX_DEPTH)


def repaired_names(data: object, schema: _Schema) -> object:
    """Repair only the names of fields. Validation would ignore a misspelt optional field."""
    return _Repairer(schema.get("$defs", {}), only_names=True).repair(data, schema, _MAX_DEPTH)


class _Repairer:
    def __init__(self, definitions: Mapping[str, _Schema], *, only_names: bool = False) -> None:
        self._definitions, self._only_names = definitions, only_names

    def repair(self, data: object, schema: object, depth: int) -> object:
        is_final = self._only_names and not isinstance(data, dict | list)
        if is_final or not depth or not isinstance(schema, dict):
            return data
        if "$ref" in schema:
            return self.repair(data, self._resolved(schema), depth - 1)
        if "anyOf" in schema:
            options = [each for each in schema["anyOf"] if each.get("type") != "null"]
            is_clear = len(options) == 1 and data is not None
            return self.repair(data, options[0], depth) if is_clear else data
        if choices := schema.get("enum") or ("const" in schema and [schema["const"]]):
            return _only_match(data, choices) if isinstance(data, str | int) else data
        wanted = schema.get("type")
        if wanted == "array" and isinstance(data, dict):
            if self._only_names or not self._is_one_item(data, schema.get("items")):
                return data
            data = [data]
        elif wanted is not None and not self._only_names:
            data = _as_type(data, wanted)
        if wanted == "array" and isinstance(data, list) and "prefixItems" not in schema:
            return [self.repair(item, schema.get("items"), depth - 1) for item in data]
        if wanted == "object" and isinstance(data, dict):
            return self._repair_object(data, schema, depth - 1)
        return data

    def _resolved(self, schema: _Schema) -> _Schema:
        if (reference := schema.get("$ref")) is None:
            return schema
        return self._definitions.get(reference.rpartition("/")[2], {})

    def _is_one_item(self, data: dict[str, object], items: object) -> bool:
        """Whether an object is one item of an array. `{}` and `{"items": [...]}` may not be."""
        fields = self._resolved(items).get("properties") if isinstance(items, dict) else None
        if fields:
            return bool(data) and all(_only_match(key, fields) in fields for key in data)
        return not all(isinstance(value, list | dict) for value in data.values())

    def _repair_object(self, data: dict[str, object], schema: _Schema, depth: int) -> object:
        if not (fields := schema.get("properties")):
            values = schema.get("additionalProperties")
            return {key: self.repair(value, values, depth) for key, value in data.items()}
        # If the class takes extra fields, a key that is close to a field's name may be one of them.
        keeps_names = self._only_names and schema.get("additionalProperties")
        names = {key: key if keeps_names else _only_match(key, fields) for key in data}
        if len(data) == 1 and not keeps_names and not fields.keys() & names.values():
            [(outer, inner)] = data.items()  # As in {"arguments": {...}}.
            is_wrapper = inner and _WRAPPER_KEY.fullmatch(outer.lower())
            if is_wrapper and isinstance(inner, dict) and inner.keys() <= fields.keys():
                return self._repair_object(inner, schema, depth)
        if len(set(names.values())) < len(names):
            return data
        repaired = {}
        for key, value in data.items():
            field = fields.get(names[key])
            is_optional = field is not None and names[key] not in schema.get("required", ())
            if self._only_names or not (value is None and is_optional and not _allows_null(field)):
                repaired[names[key]] = self.repair(value, field, depth)
        return repaired


def _allows_null(schema: _Schema) -> bool:
    if "anyOf" in schema:
        return any(map(_allows_null, schema["anyOf"]))
    if "enum" in schema:
        return None in schema["enum"]
    return schema.get("type", "null") == "null" and "$ref" not in schema


def _as_type(data: object, wanted: str) -> object:
    found = _JSON_TYPES[type(data)]
    if found in (wanted, "null"):
        return data
    if isinstance(data, str) and wanted in ("array", "object"):
        with suppress(ValueError):
            if _JSON_TYPES[type(inner := _read(data))] == wanted:
                return inner
    if wanted == "array":
        return data if isinstance(data, str) and _NOT_ONE_ITEM.search(data) else [data]
    if isinstance(data, list) and len(data) == 1 and not isinstance(data[0], list):
        return _as_type(data[0], wanted)
    if wanted == "string":
        # A fraction is not converted, because the version 1.10 would become "1.1".
        return str(data) if found == "integer" else data
    return data.strip() if isinstance(data, str) else data


def _only_match(given: str | int, choices: Iterable[object]) -> Any:
    """Return the one choice that differs from `given` only in case and separators, or `given`."""
    if given in choices:
        return given
    matches = [each for each in choices if _simplified(each) == _simplified(given)]
    is_clear = len(matches) == 1 and not _are_different_symbols(str(given), str(matches[0]))
    return matches[0] if is_clear else given


def _are_different_symbols(given: str, choice: str) -> bool:
    # In a unit, the choice of capitals has a meaning: "MW" is not "mW", and "Mb" is not "MB".
    is_short = len(choice) <= _MAX_SYMBOL_LENGTH and given.strip() != choice
    return is_short and given != given.lower() and choice != choice.lower()


def _simplified(value: object) -> str:
    # A separator next to a digit stays, because it may be a sign or part of a range.
    return re.sub(r"(?<!\d)[-_ ](?!\d)(?=.)(?<=..)", "", str(value).strip().casefold())
