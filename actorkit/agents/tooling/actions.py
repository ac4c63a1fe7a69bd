"""An action is one name that a model may call. An agent's `tools` each give some."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable
from typing import TYPE_CHECKING, Any, Literal

import attrs

from ..messages import ToolSpec
from .signatures import signature_of

if TYPE_CHECKING:
    from ..agent import Agent
    from ..loop.calls import Call
    from ..loop.run import AgentRun
    from ..result import Result

Arguments = dict[str, Any]

TOOL_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")
DEFAULT_APPROVAL_TIMEOUT = 7 * 86_400


@attrs.frozen
class Action:
    spec: ToolSpec
    parse: Callable[[str], Arguments]
    perform: Callable[[Call, Arguments], Awaitable[str]]
    kind: Literal["tool", "pager", "worker", "local", "relay"] = "tool"
    """A pager keeps its own results short. A worker keeps its own time. A local one changes only
    the run, so it is not recorded, and those of one reply come last and in order. A relay's
    arguments are the `name` and the `arguments` of the call to make instead.
    """
    approval_rule: Callable[[Arguments], Awaitable[Arguments | None]] | None = None
    """What whoever decides is shown; None if this call needs no approval."""
    approval_timeout: float = DEFAULT_APPROVAL_TIMEOUT
    is_listed: bool = True
    """Whether each request describes it."""


class Toolset(ABC):
    """Anything in an agent's `tools` that is not a function."""

    @abstractmethod
    def _actions(self, agent: Agent[object]) -> Iterable[Action]: ...

    def _edition(self) -> object:
        """Changes when its actions do."""
        return None


class Aid(Toolset):
    """Anything in an agent's `memory`."""

    def _actions(self, agent: Agent[object]) -> Iterable[Action]:
        return ()

    async def _before(self, run: AgentRun, prompt: str) -> str | None:
        """A note for the model, which goes just before the prompt."""
        return None

    async def _after(self, result: Result[object]) -> None:
        pass


def built_in(
    function: Callable[..., Awaitable[str]],
    kind: Literal["tool", "pager", "worker", "local"],
    *,
    name: str | None = None,
    description: str | None = None,
) -> Action:
    """One of ours, from a function whose first parameter takes the call."""
    signature = signature_of(function, skip=1)
    text = signature.description if description is None else description
    spec = ToolSpec(name or function.__name__.lstrip("_"), text, signature.schema)
    return Action(spec, signature.parse, lambda call, given: function(call, **given), kind)


def check_tool_name(name: object) -> None:
    if not (isinstance(name, str) and TOOL_NAME.fullmatch(name)):
        raise ValueError(
            f"providers take only names of up to 64 letters, digits, _ and -, not {name!r}"
        )
