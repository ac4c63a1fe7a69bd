"""Describes a function to a model, from the function's type hints and docstring."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple, NotRequired, TypedDict

from ...base import needs_extra
from ...codec import hints_of, plain_function
from ..errors import ToolError
from .schemas import Schema, parse_object, schema_of, validated

with needs_extra("agents", "actorkit.agents"):
    import docstring_parser


class ToolSignature(NamedTuple):
    description: str
    schema: Schema
    kind: type
    """A TypedDict of the parameters."""

    def arguments(self, data: dict[str, object]) -> dict[str, object]:
        known = self.schema["properties"]
        if unknown := [name for name in data if name not in known]:
            raise ToolError(f"There is no parameter {unknown[0]!r:.100}. There are: {[*known]}")
        arguments: dict[str, object] = validated(data, self.kind)
        return arguments

    def parse(self, text: str) -> dict[str, object]:
        return self.arguments(parse_object(text))


def signature_of(function: Callable[..., object], *, skip: int = 0) -> ToolSignature:
    # Arguments that a `partial` has bound are left out, so the model cannot see or change them.
    bound = function.keywords if isinstance(function, partial) else {}
    parameters = list(inspect.signature(function).parameters.values())[skip:]
    shown = tuple(each.name for each in parameters if each.name not in bound)
    return _signature_of(plain_function(function), shown)


@lru_cache(maxsize=4096)
def _signature_of(function: Callable[..., object], shown: tuple[str, ...]) -> ToolSignature:
    title = f"the tool {function.__name__}"
    parameters, hints = inspect.signature(function).parameters, hints_of(function, extras=True)
    fields: dict[str, object] = {}
    for each in map(parameters.__getitem__, shown):
        if each.kind is each.POSITIONAL_ONLY:
            raise TypeError(f"{title}: a model names its arguments, so remove the / after {each}")
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            hint = hints.get(each.name, Any)
            fields[each.name] = hint if each.default is each.empty else NotRequired[hint]
    kind = typed_dict(fields)
    schema = schema_of(kind, title)
    docstring = docstring_parser.parse(inspect.getdoc(function) or "")
    schema.pop("description", None)
    properties = schema["properties"] = {name: schema["properties"][name] for name in fields}
    for described in docstring.params:
        if described.arg_name in properties and described.description:
            properties[described.arg_name]["description"] = described.description
    for name in fields:
        if type(default := parameters[name].default) in (bool, int, str) and default != "":
            properties[name]["default"] = default
    return ToolSignature((docstring.description or "").strip(), schema, kind)


def typed_dict(fields: dict[str, object]) -> Any:
    make: Any = TypedDict
    return make("Arguments", fields)
