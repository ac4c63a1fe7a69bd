"""Describes a handler or an agent to a caller that speaks JSON, such as a protocol's client."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar, get_args, get_origin

import attrs
import msgspec

from ...base import DataError, Deadlock
from ...codec import TypeHint, chunk_type, hints_of
from ...core import declaration_of
from ...values import is_model
from ..errors import ToolError
from ..messages import ToolSpec
from ..participant import Participant
from .annotations import aliased_type, entries_of
from .rendering import json_values
from .schemas import schema_of_output
from .signatures import signature_of

_START_OF_WORD = re.compile(r"(?<=[a-z0-9])(?=[A-Z])")


class CallSchema:
    """How to call a handler, a query or an agent with JSON. Use it to serve an actor to others.

    The schemas come from the types and the docstring, by the same rules as for an agent's tools.

    Args:
        source: A `@handler` or a `@query`, such as `Counter.add`, or the class of an agent or of a
            team. For a class, the only parameter is `prompt`, and the result is the run's output.

    Attributes:
        kind: "handler" and "query" are sent with `ask`, and "stream" is sent with `stream`.
            "agent" stands for the class of an agent or of a team.
        spec: The name, the description and the JSON Schema of the arguments.
        result_schema: The JSON Schema of the result. A stream's result is the list of its chunks.
            It is None if the result has no annotation, if its type has no form in JSON, or if an
            attrs class in it has a private field or an alias.
        raises: The errors that the handler declares. For an agent, they are those of `run_stream`.

    Raises:
        TypeError: `source` is none of these, or a parameter's type has no form in JSON.
    """

    def __init__(self, source: Callable[..., object]) -> None:
        self.kind: Literal["handler", "query", "stream", "agent"]
        result: TypeHint
        if isinstance(source, type) and issubclass(source, Participant):
            declared = declaration_of(getattr(source, "run_stream", None))
            assert declared is not None
            self.kind, self._signature = "agent", signature_of(_run)
            name, description = _START_OF_WORD.sub("_", source.__name__).lower(), _purpose(source)
            result = getattr(source, "_actorkit_output", str)
        elif (declared := declaration_of(source)) is not None:
            self.kind, self._signature = declared.kind, signature_of(source, skip=1)
            name, description = declared.name, self._signature.description
            result = _result_type(source, is_stream=declared.kind == "stream")
        else:
            raise TypeError(
                "expected a @handler or a @query that is named through its class, such as"
                f" Counter.add, or the class of an agent or a team, not {source!r:.100}"
            )
        self.spec = ToolSpec(name, description, self._signature.schema)
        self.result_schema = _schema_or_none(result)
        self.raises = tuple(each for each in declared.raises if each is not Deadlock)

    def parse(self, arguments: Mapping[str, object]) -> dict[str, object]:
        """Validate JSON arguments, and convert them to the types of the parameters.

        Args:
            arguments: The decoded JSON object.

        Returns:
            The keyword arguments for `ask` or `stream`.

        Raises:
            ValueError: The arguments do not fit. The message is meant for the caller.
        """
        try:
            return self._signature.arguments(dict(arguments))
        except ToolError as error:
            raise ValueError(str(error)) from None

    def dump(self, value: object) -> object:
        """Convert a result, or one chunk of a stream, to JSON values.

        Args:
            value: The value. An object of a class that has no form in JSON becomes its `str`.

        Returns:
            Plain dicts, lists, strings, numbers, bools and None.

        Raises:
            DataError: The value cannot be written, for example because it contains itself.
        """
        try:
            return msgspec.json.decode(msgspec.json.encode(value, enc_hook=_encode))
        except (TypeError, ValueError, RecursionError) as error:
            text = f"the result of {self.spec.name} cannot be written as JSON: {error}"
            raise DataError(text) from error


def _run(prompt: str) -> None:
    """Stands for an agent's `run`, without the parameters that only the application may set.

    Args:
        prompt: The question or the task.
    """


def _purpose(cls: type) -> str:
    # The docstrings of actorkit's own classes are written for programmers, not for callers.
    own = None if cls.__module__.startswith("actorkit.") else cls.__doc__
    return inspect.cleandoc(own or f"Give a question or a task to {cls.__name__}.")


def _result_type(method: Callable[..., object], *, is_stream: bool) -> TypeHint:
    generic: Any = list
    if is_stream:
        chunks: TypeHint = generic[chunk_type(method)]
        return chunks
    result: TypeHint = hints_of(method, extras=True).get("return", Any)
    return result


def _schema_or_none(kind: TypeHint) -> dict[str, Any] | None:
    try:
        if isinstance(kind, TypeVar) or _has_renamed_field(kind, []):
            return None
        return schema_of_output(kind) or None
    except (TypeError, NameError):
        return None


def _has_renamed_field(hint: Any, seen: list[object]) -> bool:
    """Whether an attrs field is private or has an alias. It is then not written as described."""
    if hint in seen:
        return False
    seen.append(hint)
    cls = get_origin(hint) or hint
    fields = attrs.fields(cls) if isinstance(cls, type) and attrs.has(cls) else ()
    parts = (*get_args(hint), *(entries_of(hint) or {}).values(), aliased_type(hint))
    return any(field.alias != field.name for field in fields) or any(
        _has_renamed_field(part, seen) for part in parts
    )


def _encode(value: Any) -> object:
    if is_model(type(value)):
        return value.model_dump(mode="json", by_alias=True)  # The schema uses the aliases too.
    return json_values(value)
