"""The capability that makes pydantic-ai send its model and tool calls through `steps`."""

from __future__ import annotations

from collections.abc import Mapping

from pydantic_ai import UserError
from pydantic_ai.agent import EventStreamHandler
from pydantic_ai.durable_exec import JSON_CODEC, BaseDurabilityCapability, DurabilityEngineSpec
from pydantic_ai.models import Model
from pydantic_ai.tools import AgentDepsT
from pydantic_ai.toolsets import AbstractToolset, ExternalToolset, FunctionToolset, WrapperToolset

from ... import (
    DataError,
    OutcomeUnknown,
    ReplayDiverged,
    StepOptions,
    durable_sleep,
    in_durable_turn,
)
from ..options import ALL_TOOLS, checked, checked_for_each_tool
from .steps import StepBackend


class ActorkitDurability(BaseDurabilityCapability[AgentDepsT]):
    """Records each model call and each tool call of a pydantic-ai agent as a `step`.

    Pass it to the agent's `capabilities`, and run the agent in a handler of a durable actor. When
    the turn runs again, the finished calls are not repeated. Outside a durable turn nothing is
    recorded, but the options still apply. The agent needs a `name`, each of its toolsets needs an
    `id`, and the system must run on asyncio.

    Args:
        model_options: The `guards`, `timeout`, `retry`, `writes` and `on_unknown` of each model
            call, as for `tool`. A guard gets the call's `Request`, so
            `limit.weighted(lambda request: request.tokens)` limits tokens.
        tool_options: The same options for the calls of each tool. The key is the tool's own name:
            "refund", even if a toolset offers the tool as "shop_refund". The entry "*" has the
            defaults for all tools. A guard gets a dict, whose "arguments" are what the model sent.
        models: The other model instances that a run may select, by an id of your choice.
        event_stream_handler: Receives the run's events while they happen. After a restart, it does
            not get the events of finished calls again.
        name: Identifies the agent in the records. The default is the agent's name. If you rename
            the agent while turns are unfinished, pass its old name.

    Raises:
        TypeError: An option is unknown or has the wrong type.
        ValueError: The value of an option is invalid.
        UserError: When the agent is made, it has no name. When a run begins, it uses a feature that
            is refused, or `tool_options` names a tool that the agent does not have.

    **Refused features.** In a durable turn, or if there are any options, these features raise
    pydantic-ai's `UserError` before the first call:

    - A toolset that is passed to `run(toolsets=...)`. Give it to the agent instead. If it depends
      on the run, use a `DynamicToolset` with an `id`.
    - A toolset that you have written on `AbstractToolset` itself. Wrap it in a `DynamicToolset`.
    - A model instance that is passed to `run(model=...)`, unless it is in `models`.
    - A `cancellation_token`. Use `ref.interrupt` instead.

    **How a call finds its record.** A model call is identified by the conversation: the prompts,
    system prompts, replies and tool results. A tool call is identified by the run's history and
    prompt, the call's id and its arguments. So a resumed turn reacts to changes as follows:

    - If `instructions`, the model, its settings or the tools have changed, finished calls are not
      repeated. The later calls use the new values.
    - If the prompt, the history, a `system_prompt` or the `name` has changed, the model is asked
      again, and its new tool calls are made. If a tool with `on_unknown="fail"` had already been
      called, the run raises `ReplayDiverged` instead of calling that tool again.
    - If a text or an id in `deps` has changed, the run waits once for the system's `startup`
      seconds, in case the records belong to another run of this turn. Then it uses the records.

    **Several runs in one turn** keep their own records if `actorkit.gather` starts them, if their
    prompts differ, or if their `deps` differ in a text or an id. In any other case, put each run in
    a `named_branch`. Examples are runs that differ only in `instructions=`, and runs that come in a
    varying order. Otherwise one run can get another run's result before the turn fails with
    `ReplayDiverged`.

    **What is not recorded.** Output functions, validators, instruction functions, hooks and the
    code of your own `WrapperToolset` run again in a resumed turn. So does a tool that has
    `durable=False`. The `run_id`, the timestamps of requests and a run's own `timeout` start again.

    **Tools.** A tool's result must be something that pydantic can convert to JSON, or the call
    raises `DataError`. The run sees the result in its JSON form. Outside a durable turn, a tool has
    an `idempotency_key()` only if this capability has some options.

    If a run is cancelled, its finished calls keep their records, and a call that was in progress
    counts as cut off.
    """

    engine_spec = DurabilityEngineSpec(
        engine_name="actorkit",
        durable_unit_noun="step",
        durable_container_noun="turn",
        codec=JSON_CODEC,
        serialization_failure=lambda error: DataError(f"a result cannot be recorded: {error}"),
        toolset_lifecycles={
            "function": "enter-always",
            "mcp": "enter-in-durable-unit",
            "dynamic": "enter-never",
        },
        unsupported_runtime_toolset_kinds=frozenset({"function", "mcp", "dynamic"}),
        nondeterminism_error_types=(OutcomeUnknown, ReplayDiverged),
    )

    def __init__(
        self,
        *,
        model_options: StepOptions | None = None,
        tool_options: Mapping[str, StepOptions] | None = None,
        models: Mapping[str, Model] | None = None,
        event_stream_handler: EventStreamHandler[AgentDepsT] | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(models=models, event_stream_handler=event_stream_handler, name=name)
        self._model_options = checked(model_options or {}, "model_options")
        self._tool_options = checked_for_each_tool(tool_options or {})

    @property
    def in_durable_context(self) -> bool:
        """Whether calls become steps, which they do in a durable turn or if there are options."""
        return bool(self._model_options or self._tool_options) or in_durable_turn()

    def get_durable_operation_backend(self) -> StepBackend:
        """Give pydantic-ai the object that performs its calls. Applications do not call this.

        Returns:
            A backend that makes each call a step.
        """
        return StepBackend(self.name, self._model_options, self._tool_options)

    async def durable_sleep(self, seconds: float) -> None:
        """Wait between two polls of a provider's background job. Only pydantic-ai calls this.

        Args:
            seconds: How long to wait. A negative number counts as zero.

        If the wait is cancelled and the turn runs again, it waits only for the rest of the time.
        """
        await durable_sleep(max(seconds, 0), caller=self.name)

    def get_wrapper_toolset(
        self, toolset: AbstractToolset[AgentDepsT]
    ) -> AbstractToolset[AgentDepsT] | None:
        """Wrap the toolsets at the start of a run. Only pydantic-ai calls this.

        Args:
            toolset: All the toolsets of the run, combined.

        Returns:
            The toolset that the run uses instead, or None to keep `toolset`.

        Raises:
            UserError: The calls of a toolset cannot be recorded, or `tool_options` names a tool
                that the agent does not have.
        """
        wrapped = super().get_wrapper_toolset(toolset)
        if self.in_durable_context:
            leaves: list[AbstractToolset[AgentDepsT]] = []
            toolset.apply(leaves.append)
            self._check_all_are_recorded(leaves)
            self._check_tool_names(leaves)
        return wrapped

    def _check_all_are_recorded(self, toolsets: list[AbstractToolset[AgentDepsT]]) -> None:
        for toolset in toolsets:
            # pydantic-ai records its own kinds of toolset, and passes any other kind through.
            bases = type(toolset).__mro__
            bases = bases[: bases.index(AbstractToolset)]
            if not any(base.__module__.startswith("pydantic_ai.") for base in bases):
                raise UserError(
                    f"The calls of {type(toolset).__name__} would not be recorded. Wrap it, as in"
                    ' DynamicToolset(lambda ctx: toolset, id="...").'
                )

    def _check_tool_names(self, toolsets: list[AbstractToolset[AgentDepsT]]) -> None:
        unknown = self._tool_options.keys() - {ALL_TOOLS}
        for toolset in toolsets:
            if isinstance(toolset, FunctionToolset):
                unknown -= toolset.tools.keys()
            elif _lists_tools_later(toolset):
                return
        if unknown:
            raise UserError(
                f"tool_options names {min(unknown)!r}, but {self.name} has no such tool"
            )


def _lists_tools_later(toolset: AbstractToolset[AgentDepsT]) -> bool:
    return not isinstance(toolset, ExternalToolset | WrapperToolset)
