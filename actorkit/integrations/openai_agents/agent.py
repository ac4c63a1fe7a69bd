"""`durable_agent`, which copies an agent and every agent that it can reach."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar, cast
from weakref import WeakValueDictionary

from actorkit import StepOptions
from agents import Agent, FunctionTool, Handoff, RunContextWrapper, Tool

from ..options import checked
from . import sdk_internals
from .errors import NotDurableError, fatal_error_in
from .model import RecordedModel
from .options import ToolOptions
from .runs import begin_round
from .tools import agent_tool, is_wrapped, recorded_tool

AgentT = TypeVar("AgentT", bound=Agent[Any])


def durable_agent(
    agent: AgentT,
    *,
    model_options: StepOptions | None = None,
    tool_options: Mapping[str, StepOptions] | None = None,
) -> AgentT:
    """Return a copy of an agent whose model calls and tool calls are recorded steps.

    Pass the copy to `Runner.run` or `Runner.run_streamed` in a handler of a durable actor. When the
    turn runs again after a restart, each finished call returns its recorded result. Outside a
    durable turn the copy works as usual, and the options still apply. The SDK needs asyncio.

    The agents that it hands off to or uses as tools are copied with the same options. So
    `result.last_agent` is a copy: compare its `name`, not its identity. An agent that
    `durable_agent` has already returned keeps its own options. A tool from `as_tool` has no options
    of its own, so write `durable_agent(researcher, model_options=...).as_tool(...)`.

    Args:
        agent: The agent. It is not changed. Its model may be an object, a name or the default. A
            name goes to the run's `model_provider`, as usual.
        model_options: The `guards`, `timeout`, `retry`, `writes` and `on_unknown` of each model
            call, as for `tool`.
        tool_options: The same options for each function tool and MCP tool, by the tool's name. The
            key "*" gives defaults for all tools.

    Returns:
        The copy, which is an instance of the agent's class.

    Raises:
        TypeError: `agent` is not an `agents.Agent` or is already durable, or an option is unknown.
        ValueError: An option is invalid, or a name in `tool_options` matches no tool. If there are
            MCP servers, the run raises `agents.UserError` for such a name instead, once all the
            servers have listed their tools. Names are not checked if a server has a filter
            function, or if you built a `Handoff` without `handoff()`.
        agents.UserError: A tool from `as_tool` was changed so that its agent cannot be replaced.

    **Refused features.** In a durable turn, these features cannot be recorded. They raise
    `agents.UserError` before the agent's model is called:

    - `RunConfig(model=...)`. Set the model on the agent.
    - A `Session`, because its history would differ in the next run of the turn. Keep
      `result.to_input_list()` in the scratchpad, and pass it as the input. The SDK may already have
      added the prompt to the `Session` when the run is refused.
    - `ComputerTool`, `LocalShellTool`, a local `ShellTool`, `ApplyPatchTool` and `CustomTool`. Use
      a function tool.
    - `RunConfig(sandbox=...)`. Use a function tool that calls the sandbox.
    - `RunConfig(input_queue=...)`. Send a message to the actor.
    - `ModelSettings(timeout=...)` and `ModelSettings(retry=...)`. Use `model_options`.

    `previous_response_id` and `conversation_id` are allowed. With `conversation_id`, the history is
    on OpenAI's server, so a model call that was cut off and is made again may add its input twice.
    Realtime and voice agents are not supported.

    **How a call finds its record.** A model call is identified by its input: the prompt and the
    conversation so far. A tool call is identified by its name, its arguments, its call id and the
    reply that asked for it. If a changed prompt leads to a call of an `"on_unknown": "fail"` tool
    that the earlier run had already called, the run raises `ReplayDiverged`. This can take up to
    the system's `startup` seconds.

    **Several runs in one turn** may be started with `actorkit.gather` or `asyncio.gather`. If their
    prompts are equal, the agent's name and the `context` tell them apart. The context is compared
    like an object that a tool is bound to. If the contexts differ only in bools, floats, lists or
    the amounts in a dict, or if the runs come in a varying order, put each run in a `named_branch`.
    If the context differs from the record, the call waits for up to the system's `startup` seconds
    in case the record belongs to another run, and then takes the record.

    **Errors of tools.** Guards and retries see the exception that a tool raised. The SDK turns it
    into text for the model only after the last attempt. An MCP result that has `isError` is a
    result and not an exception, so it is not retried. A recorded error is raised again as its
    class, with the attributes that are data. So a `failure_error_function` should not read an
    attribute such as an HTTP response.

    `OutcomeUnknown`, `ReplayDiverged`, `Deadlock`, `StoreError` and `DataError` end the run, and
    the SDK then cancels the run's other tool calls. The model never sees these errors, even if they
    come from an actorkit tool inside a function tool. There is one exception. If you have replaced
    a tool's `on_invoke_tool` with a wrapper around the old value, the SDK turns errors into text
    inside your wrapper. Give such a tool `failure_error_function=None`.

    **Results of tools.** The model gets the same tool output in every run of the turn. Your own
    code can see a result too, for example in a hook or with
    `tool_use_behavior="stop_on_first_tool"`. In a durable turn, that result always comes from the
    record. It is an equal value if the tool returned JSON values, or a value of its declared return
    type that pydantic can rebuild. For any other object, it is the output that the model gets,
    which is usually `str(result)`.

    **Traces and replays.** The trace shows a model call with its messages and tokens. It also shows
    the cost, if the genai-prices package is installed and knows the model. The listing of an MCP
    server's tools is not recorded, so the servers must also be connected in a replay.
    """
    if not isinstance(agent, Agent):
        raise TypeError(f"durable_agent takes an agents.Agent, not {agent!r:.100}")
    if isinstance(agent, _DurableAgent):
        raise TypeError(f"the agent {agent.name} is already durable: pass the original agent")
    copier = _Copier(checked(model_options or {}, "model_options"), ToolOptions(tool_options or {}))
    copied = copier.copy_of(agent)
    copier.check_tool_names()
    return copied


class _DurableAgent(Agent[Any]):
    """The first base class of each copy. The other base is the class of the original agent."""

    _copier: ClassVar[_Copier]
    _original: Agent[Any]

    def __post_init__(self) -> None:
        super().__post_init__()  # type: ignore[no-untyped-call]
        self._copier.wrap_parts(self)  # `clone` may have been given another model or other tools.

    async def get_all_tools(self, run_context: RunContextWrapper[Any]) -> list[Tool]:
        # The runner calls this before each model call, and before it continues a paused run.
        self._copier.wrap_parts(self)  # The application may have added a tool since.
        begin_round(self, run_context)
        return [self._copier.wrap_tool(each) for each in await super().get_all_tools(run_context)]

    async def get_mcp_tools(self, run_context: RunContextWrapper[Any]) -> list[Tool]:
        tools = [self._copier.wrap_tool(each) for each in await super().get_mcp_tools(run_context)]
        self._copier.note_mcp_tools_listed(self)
        return tools


class _Copier:
    """Makes the copies for one call of `durable_agent`, including those needed only in a run."""

    def __init__(self, model_options: StepOptions, tool_options: ToolOptions) -> None:
        self._model_options, self._tool_options = model_options, tool_options
        self._classes: dict[type, type[_DurableAgent]] = {}
        self._copies: WeakValueDictionary[int, _DurableAgent] = WeakValueDictionary()
        """The copy of each agent by the agent's id, so that a cycle of handoffs stays a cycle."""
        self._unlisted: set[int] = set()
        """The ids of the MCP servers that may have tools that are not known yet."""
        self._has_unknown_agents = False

    def copy_of(self, agent: AgentT) -> AgentT:
        if isinstance(agent, _DurableAgent):
            return agent
        if (copied := self._copies.get(id(agent))) is None:
            copied = self._copies[id(agent)] = cast(_DurableAgent, copy.copy(agent))
            copied.__class__ = self._class_for(type(agent))
            copied._original = agent  # While the agent lives, no other object gets its id.
            copied.tools, copied.handoffs = list(agent.tools), list(agent.handoffs)
            self._unlisted.update(map(id, agent.mcp_servers))
            self.wrap_parts(copied)
        return cast(AgentT, copied)

    def _class_for(self, cls: type) -> type[_DurableAgent]:
        """The class holds the copier, because `clone` keeps only the class and the fields."""
        if cls not in self._classes:
            bases = (_DurableAgent,) if cls is Agent else (_DurableAgent, cls)
            members = {"_copier": self, "__module__": cls.__module__}
            self._classes[cls] = type(cls.__name__, bases, members)
        return self._classes[cls]

    def wrap_parts(self, agent: Agent[Any]) -> None:
        """Wrap the agent's model, tools and handoffs, unless they are wrapped already."""
        model = agent.model
        if not isinstance(model, RecordedModel):
            agent.model = RecordedModel(model, agent.name, self._model_options)
        elif model.agent_name != agent.name or model.options is not self._model_options:
            agent.model = RecordedModel(model.wrapped, agent.name, self._model_options)
        tools = [self.wrap_tool(each) for each in agent.tools]
        # The SDK refuses an assignment to `tools` while two runs use the agent.
        if any(new is not old for new, old in zip(tools, agent.tools, strict=True)):
            agent.tools = tools
        agent.handoffs = [
            self._wrap_handoff(each) if isinstance(each, Handoff) else self.copy_of(each)
            for each in agent.handoffs
        ]

    def wrap_tool(self, tool: Tool) -> Tool:
        if not isinstance(tool, FunctionTool) or is_wrapped(tool):
            return tool
        if (agent := sdk_internals.agent_of(tool)) is not None:
            return agent_tool(tool, self.copy_of(agent))
        return recorded_tool(tool, self._tool_options.of(tool))

    def _wrap_handoff(self, handoff: Handoff[Any, Any]) -> Handoff[Any, Any]:
        if getattr(handoff, "_actorkit_is_wrapped", False):
            return handoff
        copied, format_error = copy.copy(handoff), handoff.failure_error_function
        vars(copied)["_actorkit_is_wrapped"] = True
        if (target := sdk_internals.target_of(handoff)) is None:
            self._has_unknown_agents = True
        else:
            # The SDK and `_copies` hold the copy weakly, so the handoff must keep it alive.
            vars(copied)["_actorkit_target"] = target = self.copy_of(target)
            sdk_internals.set_target(copied, target)

        async def invoke(context: RunContextWrapper[Any], arguments: str) -> Agent[Any]:
            chosen: Agent[Any] = await handoff.on_invoke_handoff(context, arguments)
            return self.copy_of(chosen)

        copied.on_invoke_handoff = invoke
        if format_error is not None:

            def format_or_raise(context: RunContextWrapper[Any], error: Exception) -> Any:
                if (fatal := fatal_error_in(error)) is not None:
                    raise fatal
                return format_error(context, error)

            copied.failure_error_function = format_or_raise
        return copied

    def check_tool_names(self) -> None:
        if not (self._unlisted or self._has_unknown_agents):
            self._tool_options.check_names()

    def note_mcp_tools_listed(self, agent: Agent[Any]) -> None:
        # A filter function may show other tools to the next run, so its list is never complete.
        if any(callable(getattr(each, "tool_filter", None)) for each in agent.mcp_servers):
            return
        if agent.mcp_servers:
            self._unlisted.difference_update(map(id, agent.mcp_servers))
            try:
                self.check_tool_names()
            except ValueError as error:
                raise NotDurableError(str(error)) from None
