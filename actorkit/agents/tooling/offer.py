"""Turns a function or a `@tool` into an action that a model may call."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

from supervisors.utils import check_seconds

from ...tools import Tool
from ..base_agent import BaseAgent
from ..errors import ToolError
from ..live.updates import ToolProgress
from ..messages import ToolSpec
from ..run_state import PendingCall
from .actions import DEFAULT_APPROVAL_TIMEOUT, Action, Arguments, Toolset, check_tool_name
from .rendering import json_values
from .results import ToolResult, render_with
from .schemas import JsonType, parse_object
from .signatures import signature_of

ApprovalOption = bool | Callable[..., bool]

_current_call: ContextVar[PendingCall] = ContextVar("actorkit.current_call")

_DETAILED = "detailed"
_RENDER_IN_FULL = render_with()
_SWITCH = JsonType(bool, _DETAILED)
_DETAILED_SCHEMA = {_DETAILED: {"type": "boolean", "description": "True for the full result."}}


class Offer(Toolset):
    """A tool or a function, with options for how an agent offers it to the model.

    A function that is listed directly in an agent's `tools` is treated as `Offer(function)`, so the
    rules below apply to every such tool.

    Args:
        tool: The function or `@tool`.
        name: The name that the model sees. The default is the function's name.
        description: The description that the model sees. The default comes from the docstring.
        approval: True if every call needs approval, or a function that takes the call's arguments
            and returns whether this call needs approval.
        approval_timeout: A call is denied if nobody has decided after this many seconds. The
            default is a week. Only a spawned agent can wait for approval.
        concise: A function that shortens the result. The model gets the short form, unless it
            passes `detailed=true`.

    Raises:
        TypeError: `approval` is neither a bool nor a function, or `approval` or `concise` is async.
        ValueError: Providers would not accept the name.

    **What the model is told.** The model gets the function's name, its whole docstring, and a JSON
    Schema of its parameters. Describe the parameters in the style of Google, NumPy or Sphinx.
    Arguments that a `functools.partial` has bound are hidden from the model. A decorator without
    `functools.wraps` hides the parameters, so a warning is logged for a tool that takes only
    `*args` or `**kwargs`.

    A parameter's type may be any of these, nested to any depth. A type that has no form in JSON
    makes `spawn` raise a `TypeError` that names the tool.

    - A built-in type, a date, a `Decimal`, a `UUID`, a `Path`, an `Enum` or a `Literal`.
    - An attrs class, a dataclass, a `TypedDict` or a pydantic model. The class's docstring and
      defaults reach the model too.
    - A union. If two classes in a union have the same fields, the model must also give the name of
      the class, as `"class"`.
    - `Annotated[...]` with a description as text, with pydantic's `Field` or validators, or with
      the constraints of annotated-types. A `Field` may also be the parameter's default, as in
      `limit: int = Field(5, le=10)`. Constraints are in the schema, and are enforced.

    **Repairs.** A mistake in the arguments is repaired if it has only one possible meaning:

    - JSON is accepted in a code fence, encoded twice, with a trailing comma, or with Python's
      quotes.
    - A wrapper is removed, as in `{"arguments": {"city": "Oslo"}}`. Its key must be `arguments`,
      `args`, `kwargs`, `parameters`, `params`, `properties`, `input`, `output`, `result`, `data`,
      `answer` or `final_answer`. Any other key may change the meaning, as `exclude` does.
    - `cityName` matches `city_name`, and `"Celsius"` matches the choice `"celsius"`, if there is
      only one match.
    - `"3"` is converted for an `int`, and `17` for a `str`.
    - For a `list[str]`, `"Oslo"` becomes `["Oslo"]`, and a list that was written as JSON text is
      decoded.
    - `null` becomes the default, if the parameter has one and cannot be None.

    Anything ambiguous is refused: JSON that was cut off, an unknown parameter, or `"Oslo, Rome"`
    for a list. An unknown key inside an object is refused if the object also leaves out a field,
    because the key may be a misspelling. So `{"amount": 5, "curency": "EUR"}` does not get the
    default currency. An unknown key beside complete data is ignored. A pydantic model with
    `extra="allow"` gets every key, and a model with `extra="forbid"` refuses every unknown key.

    **Calls.** The calls of one reply, at most 64, run at the same time. A plain `def` runs in a
    thread, but an async function under a plain `functools.wraps` decorator is awaited. If the model
    names an unknown tool, if its arguments are invalid, or if the tool raises an exception, the
    model gets the error as that call's result. If a reply was cut off or refused, its calls are not
    made.

    **Results.** Text is given to the model unchanged. A pandas or polars table is given as CSV,
    without a pandas index that only counts the rows. Any other value is given as JSON, and an
    iterator is read for at most 10,000 items. A result may contain `Attachment`s. `ContextPolicy`
    limits the size of a result.
    """

    def __init__(
        self,
        tool: Callable[..., object],
        *,
        name: str | None = None,
        description: str | None = None,
        approval: ApprovalOption = False,
        approval_timeout: float = DEFAULT_APPROVAL_TIMEOUT,
        concise: Callable[[Any], object] | None = None,
    ) -> None:
        self._tool: Tool[..., object] = tool if isinstance(tool, Tool) else Tool(tool, None)
        self._name = self._tool.__name__ if name is None else name
        check_tool_name(self._name)
        check_seconds(f"the tool {self._name}: approval_timeout", approval_timeout)
        if not (isinstance(approval, bool) or callable(approval)):
            raise TypeError(f"the tool {self._name}: approval is True or a function")
        if inspect.iscoroutinefunction(approval) or inspect.iscoroutinefunction(concise):
            raise TypeError(f"the tool {self._name}: approval and concise are not async")
        self._description, self._approval = description, approval
        self._approval_timeout, self._concise = approval_timeout, concise

    def _actions(self, agent: BaseAgent) -> Iterable[Action]:
        tool, concise, approval = self._tool, self._concise, self._approval
        if self._actorkit_needs_agent():
            tool = tool.__get__(agent, type(agent))
        signature, tool = signature_of(tool._tool_function), _with_progress_for_followers(tool)
        schema = signature.schema
        if concise is not None:
            if _DETAILED in schema["properties"]:
                raise TypeError(f"the tool {self._name}: concise adds `detailed`, so rename yours")
            schema = schema | {"properties": schema["properties"] | _DETAILED_SCHEMA}

        def parse(text: str) -> Arguments:
            data = parse_object(text)
            if concise is None:
                return signature.arguments(data)
            switch = {_DETAILED: _SWITCH.validate(data.pop(_DETAILED, None) or False)}
            return signature.arguments(data) | switch

        def tool_arguments(arguments: Arguments) -> Arguments:
            if concise is None:
                return arguments
            return {key: value for key, value in arguments.items() if key != _DETAILED}

        async def perform(call: PendingCall, arguments: Arguments) -> ToolResult:
            render = (
                render_with(concise) if concise and not arguments[_DETAILED] else _RENDER_IN_FULL
            )
            token = _current_call.set(call)
            try:
                result: ToolResult = await tool._invoke((), tool_arguments(arguments), render)
                return result
            finally:
                _current_call.reset(token)

        async def approval_rule(arguments: Arguments) -> Arguments | None:
            given = inspect.signature(tool._tool_function).bind(**tool_arguments(arguments))
            given.apply_defaults()
            values = {name: given.arguments[name] for name in signature.names}
            if tool._wants_approval is not None and await tool._wants_approval():
                return values
            try:
                return values if approval is True or (approval and approval(**values)) else None
            except Exception as error:
                text = f"Not run, because its rule for approval failed: {error}"
                raise ToolError(text) from error

        description = signature.description if self._description is None else self._description
        spec = ToolSpec(self._name, description, schema)
        check = approval_rule if approval or tool._wants_approval else None
        return [
            Action(spec, parse, perform, "tool", check, self._approval_timeout, writes=tool._writes)
        ]

    def _actorkit_needs_agent(self) -> bool:
        # A method that is listed in the body of its own class is not yet bound to an instance.
        function = self._tool._tool_function
        return inspect.isfunction(function) and "self" in inspect.signature(function).parameters


def _with_progress_for_followers(tool: Tool[..., object]) -> Tool[..., object]:
    def on_progress(value: object) -> object:
        call = _current_call.get()
        call.run.publish(ToolProgress(call.tool_call.id, call.tool_call.name, json_values(value)))
        return tool._on_progress and tool._on_progress(value)

    reporting = copy.copy(tool)
    reporting._on_progress = on_progress
    return reporting
