"""The `Agent` actor: its options, its handlers and its types."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any, Generic, get_origin

import attrs
from anyio.lowlevel import cancel_shielded_checkpoint
from typing_extensions import TypeVar

from ..base import run_at_once, run_in_slices
from ..codec import resolve_hint
from ..core import handler, may_be_hidden, query, system_time
from . import editing
from .attachments import Attachment
from .base_agent import BaseAgent, Instructions
from .budget import Budget
from .context import Context, ContextPolicy, Leftovers
from .conversation import Conversation, Notes, SessionState
from .current import current_session, emit_event, own_turn_loop
from .deps import Deps, DepsAttribute
from .errors import BadRequest, ModelError
from .live.feed import feed_of, own_feed
from .live.steering import discard_steering
from .live.updates import Approval
from .loop import recovery
from .loop.run import AgentRunner
from .messages import Delta, Message
from .middleware import Middleware
from .middleware_option import check_middleware
from .models.model import Model
from .models.provider import resolve_model_names
from .participant import (
    check_task,
    declare_types,
    run_options,
    run_with_subscribers,
    set_options,
    subscripted_bases,
    with_arguments_of,
    with_deps,
)
from .result import Result
from .sessions import enter_session, oldest_use, session_of_query
from .tooling.actions import RunHook, Toolset
from .tooling.format_1 import building_tools, is_format_1_turn
from .tooling.toolbox import Toolbox, toolbox_for, tools_version

Output = TypeVar("Output", default=str, covariant=True)

Tools = Sequence[Callable[..., Any] | Toolset]

# A run needs no timeout, because its budget limits it. The conversation is committed however the
# run ends, so that the agent remembers what it has already done and said.
_run_handler = handler(
    timeout=None, raises=(ModelError, BadRequest), interrupted="commit", raised="commit"
)


class Agent(BaseAgent, Generic[Output, Deps]):
    """An actor whose scratchpad is a conversation with a model that calls tools.

    Set each option as a class attribute, or pass it to the constructor. An agent answers with text,
    unless its class names an output type: `class Triage(Agent[Verdict])` answers with a validated
    `Verdict`. A second type, as in `Agent[str, Customer]`, is the type of `deps`.

    An agent that was not spawned can still `run`, but it has no stream, workers or approvals.

    Args:
        model: The model to ask. Text such as "anthropic:claude-sonnet-5-5" is short for a
            `ProviderModel`. A worker or a team member without a model uses its parent's.
        instructions: The system prompt. It may also be a method, or a function without arguments,
            that is called once for each run. It may be async.
        tools: The functions, `@tool`s, methods and toolsets that the model may call. The toolsets
            are `Offer`, `Worker`, `Handoff`, `Workspace`, `Notebook` and `MCPServer`. `Offer`
            describes how any function becomes a tool.
        examples: Example messages, which come before the conversation in every request.
        budget: The default limits of each run.
        context: How the conversation is kept within the model's window.
        summariser: The model that summarises old messages. The default is `model`.
        memory: Any of `Recall`, `SharedSession` and `Prefetch`, from `actorkit.memory`.
        middleware: Instances of `Middleware`. The first is outermost.

    Attributes:
        deps: During a run, what was passed to `run` as `deps`.

    Raises:
        TypeError: An option is invalid, there is no model, or the type of a tool's parameter has no
            form in JSON. `spawn` raises this error, or the first run of an agent that was not
            spawned.

    **Typed output.** The output type may be any type that a tool's parameter can have. The model
    answers by calling the tool `final_answer`. If the type is one class, its fields are the
    arguments of that tool. A union, a list or a number goes in the single argument `answer`, so a
    script writes `ToolCall("final_answer", {"answer": {"reason": "No receipt."}})`. For a union of
    classes, the model may leave out `answer` if all its arguments are fields of one class.

    An invalid answer that was meant for one class of a union is refused, even if another class has
    defaults for all its fields. However, `{"answer": {}}` is a valid answer for such a class. Give
    the class a required field if the model must choose it explicitly.

    **Sessions.** An agent keeps one conversation for each session, which a sender chooses with
    `ref.options(session=...)`. Messages without a session share a conversation of their own. A
    conversation is dropped when its session has had no turn for `Retention(sessions=...)`, which is
    30 days by default. Each later turn deletes about 2,000 messages of such sessions. Beyond 1,000
    other sessions, the least recently used session is dropped. The agent loads all its sessions
    when it starts, and takes one turn at a time for all of them.
    """

    tools: Tools = ()
    memory: Sequence[RunHook] = ()
    deps = DepsAttribute[Deps]()

    _actorkit_deps_type: Any = Any
    _actorkit_toolbox: Toolbox | None = None

    def __init__(
        self,
        model: Model | str | None = None,
        *,
        instructions: Instructions | None = None,
        tools: Tools | None = None,
        examples: Sequence[Message] | None = None,
        budget: Budget | None = None,
        context: ContextPolicy | None = None,
        summariser: Model | str | None = None,
        memory: Sequence[RunHook] | None = None,
        middleware: Sequence[Middleware] | None = None,
    ) -> None:
        if middleware is not None:
            check_middleware(middleware, type(self))
        set_options(
            self,
            model=model,
            instructions=instructions,
            tools=tools,
            examples=examples,
            budget=budget,
            context=context,
            summariser=summariser,
            memory=memory,
            middleware=middleware,
        )

    def __init_subclass__(cls, **options: Any) -> None:
        for base in subscripted_bases(cls, Agent):
            output, deps = (resolve_hint(each, cls) for each in _types_of(base))
            cls._actorkit_output, cls._actorkit_deps_type = output, deps
            # After a handoff or a refusal there is no output.
            declare_types(cls, cls._actorkit_output | None, deps)
        super().__init_subclass__(**options)

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        """Check the agent's options when it starts. Override this method to open resources.

        Raises:
            TypeError: An option is invalid, or the agent has no model.

        The method holds nothing, so a cancellation leaves nothing to clean up.
        """
        checked_setup(self)  # An invalid option then fails `spawn`, instead of the first run.
        yield

    @_run_handler
    async def run(
        self,
        prompt: str,
        *,
        budget: Budget | None = None,
        attachments: Sequence[Attachment] = (),
        deps: Deps | None = None,
    ) -> Result[Output]:
        """Work on the prompt until the model answers or the budget is spent.

        The run continues the conversation of the message's session.

        Args:
            prompt: The user's message.
            budget: The limits of this run. The default is the agent's `budget`.
            attachments: Images, PDFs and audio for the model, of at most 20 MB together. There may
                be at most 100.
            deps: Data for this run's tools, instructions and middleware, such as the user. The
                model never sees it. A durable agent stores it with the message.

        Returns:
            The output, the reason why the run stopped, and what the run spent.

        Raises:
            ModelError: The model failed, even after its retries and its fallback.
            NoAnswer: The agent has an output type, and the run ended without a valid answer.
            UnsupportedAttachment: The model cannot take one of the attachments.
            ValueError: The prompt, the budget or the attachments are invalid, or the budget has a
                cost and a model's price is unknown.

        If the run is interrupted, the conversation keeps the prompt, the text that was shown and
        the finished results. Each open call gets a result that says that it was interrupted.
        Cancelling the caller interrupts the run, unless the agent is durable. If the model fails,
        the conversation keeps the finished steps. If there are none, it does not keep the prompt
        either.

        A subclass may override this method with `@handler`, and call `super().run`. The new method
        keeps the options of this handler: it has no timeout, and the conversation is committed even
        if the run is interrupted or the model fails. An option that you give to `@handler` wins,
        and your `raises` are added. `run_stream` calls your method. Give your method the parameters
        `attachments` and `deps` if callers pass them.
        """
        own_feed(self)  # This creates the feed, so that the transcript shows a failed check too.
        check_task(prompt, budget := self.budget if budget is None else budget, attachments)
        model, toolbox = checked_setup(self)
        await _enter_session(self, toolbox.is_format_1)
        runner = AgentRunner(self, model, toolbox, budget, await self._actorkit_context())
        with with_deps(self, deps):
            return await runner.execute(prompt, attachments)

    @_run_handler
    async def run_stream(
        self,
        prompt: str,
        *,
        budget: Budget | None = None,
        attachments: Sequence[Attachment] = (),
        deps: Deps | None = None,
    ) -> AsyncIterator[Delta | Message | Approval | Result[Output]]:
        """Call `run`, and stream its progress. The errors of `run` are raised too.

        The agent waits for the reader to take each `Delta`, so a slow reader slows the run and uses
        up the model's timeout. A durable agent waits for at most ten seconds in total, and then
        continues without the reader. Deltas are never stored. For several readers, use `follow`.

        Args:
            prompt: The user's message.
            budget: The limits of this run. The default is the agent's `budget`.
            attachments: Images, PDFs and audio for the model, as for `run`.
            deps: Data for this run, as for `run`.

        Yields:
            A `Delta` for each piece of text, each finished `Message`, an `Approval` for each call
            that needs approval, and finally the `Result`.

        Raises:
            RuntimeError: The method was called directly, instead of through `ref.stream`.

        If the reader leaves or is cancelled, the run is interrupted as `run` describes. A durable
        agent finishes the run anyway.
        """
        yield await run_with_subscribers(self, prompt, run_options(budget, attachments), deps)

    @handler(raises=BadRequest)
    async def rewind(self, reason: str = "the user asked for it.") -> bool:
        """Return the conversation to its last mark. The effects of tool calls are not undone.

        A mark is a saved state of the conversation, the plan and the notes. The agent sets a mark
        before each prompt and after every fifth step, and keeps the last three marks. Each further
        call goes back one more mark. Usage and files are never rolled back.

        The model gets a note that names the undone calls, but not their arguments. So you can use
        this method to remove harmful text from the context.

        Args:
            reason: Why the steps were undone. The model is told this in a note.

        Returns:
            False if there is no mark left to return to.

        Raises:
            ValueError: The reason is not text.

        The message waits for a run in progress to end. If the caller is cancelled meanwhile, a
        plain agent withdraws the message, but a durable agent still handles it.
        """
        if not isinstance(reason, str):
            raise BadRequest(f"the reason is text, not {reason!r:.100}")
        async with _editing(self, in_own_session=current_session() is not None) as context:
            if has_rewound := recovery.rewind(context, reason):
                emit_event(self, "recovery", "returned")
        return has_rewound

    @may_be_hidden
    @handler(raises=BadRequest)
    async def truncate(self, message_id: str) -> None:
        """Remove a message and all that follow it. The effects of tool calls are not undone.

        To edit a prompt or to regenerate its answer, truncate at the prompt and run it again. If
        the message is a tool's result, the reply that made the call is removed too.

        The messages leave the transcript and the model's context, but the stored history keeps
        them. Texts from `steer` that are still waiting are discarded.

        Args:
            message_id: The `id` of a message of the transcript.

        Raises:
            ValueError: The conversation has no such message. The error is also a `LookupError`.

        The message waits for a run in progress to end. If the caller is cancelled meanwhile, a
        plain agent withdraws the message, but a durable agent still handles it.
        """
        async with _editing(self) as context:
            await editing.truncate(context, feed_of(self).archive, message_id)
        await discard_steering(self)

    @may_be_hidden
    @handler(raises=BadRequest)
    async def load(self, messages: Sequence[Message]) -> None:
        """Replace the conversation, for example by one that was exported from another system.

        Middleware does not see the messages until they are in a request. Texts from `steer` that
        are still waiting are discarded.

        Args:
            messages: At most 10,000 messages, oldest first. They get new ids, and keep their times.

        Raises:
            ValueError: A message is invalid, or a call is not followed by its result.

        The message waits for a run in progress to end. If the caller is cancelled meanwhile, a
        plain agent withdraws the message, but a durable agent still handles it.
        """
        editing.check_messages(messages)
        await discard_steering(self)
        await _clear(self, all_sessions=False)
        async with _editing(self) as context:
            for message in messages:
                context.add(attrs.evolve(message))
            context.marks = (context.view(),)

    @handler
    async def reset(self) -> None:
        """Begin a new conversation. The usage and the stored history are kept.

        If the message has a session, only that session is reset. Otherwise all sessions are reset.
        Texts from `steer` that are still waiting are discarded.

        The message waits for a run in progress to end. If the caller is cancelled meanwhile, a
        plain agent withdraws the message, but a durable agent still handles it.
        """
        await discard_steering(self, all_sessions=current_session() is None)
        await _clear(self, all_sessions=current_session() is None)
        if is_format_1_turn():  # The ids of calls depend on the ids of messages.
            self.scratchpad = Conversation()

    @query
    def conversation(self) -> list[Message]:
        """Return the messages that the model would see, as of the end of the last run.

        Without a session, they are those of the session that was used last. Old messages may be
        masked or summarised. For the messages that a person should see, use `transcript`.
        """
        return run_at_once(Context.load(self.scratchpad, _queried_state(self))).shown

    @query
    def notes(self) -> Notes:
        """Return the plan and the notes that the model has written with a `Notebook`."""
        return _queried_state(self).view.notes

    @handler(raises=BadRequest)
    async def history(self, limit: int = 1000, *, skip: int = 0) -> list[Message]:
        """Return the latest messages of a durable agent, in full and oldest first.

        The store keeps each message for `Retention(history=...)`, which is 30 days by default. That
        includes messages that were summarised, truncated or refused. The newest 40 MB of
        attachments have their content. For older ones, `has_data` is False.

        Args:
            limit: The largest number of messages to return.
            skip: How many of the newest messages to leave out.

        Raises:
            ValueError: The agent is not durable, or `limit` or `skip` is not a count.

        This method is a turn, so it waits for a run in progress to end. It changes nothing, so a
        cancellation leaves nothing behind.
        """
        turn_loop = own_turn_loop(self)
        if turn_loop is None or not turn_loop.inbox.durable:
            raise BadRequest("only a durable agent keeps its history: ask for its conversation")
        if not all(isinstance(count, int) and count >= 0 for count in (limit, skip)):
            raise BadRequest(f"limit and skip are counts, not {limit!r} and {skip!r}")
        return await feed_of(self).archive.read_history(self.scratchpad.files, limit, skip)


async def _keep(agent: BaseAgent, leftovers: Leftovers) -> None:
    if (feed := own_feed(agent)) is not None:
        await feed.archive.keep(leftovers)


async def _enter_session(agent: BaseAgent, format_1: bool = False) -> None:
    if not hasattr(agent, "scratchpad"):  # The agent was not spawned.
        agent.scratchpad = Conversation()
    if not format_1:
        await _keep(agent, enter_session(agent.scratchpad))
    elif (session := current_session()) != agent.scratchpad.session:
        # The first release kept the conversation of only one session.
        agent.scratchpad = Conversation(session=session)


async def _clear(agent: BaseAgent, *, all_sessions: bool) -> None:
    await _enter_session(agent)
    await _keep(agent, Leftovers(blobs=agent.scratchpad.clear(all_sessions=all_sessions)))
    if (feed := own_feed(agent)) is not None:
        feed.mark_edited(all_sessions=all_sessions)


@asynccontextmanager
async def _editing(agent: BaseAgent, *, in_own_session: bool = True) -> AsyncIterator[Context]:
    if in_own_session:
        await _enter_session(agent)
    context = await run_in_slices(Context.load(agent.scratchpad), cancel_shielded_checkpoint)
    added: list[Message] = []
    context.on_message, context.time = added.append, round(system_time(), 3)
    yield context
    leftovers = run_at_once(context.save())  # During a pause, the transcript would have a gap.
    if (feed := own_feed(agent)) is not None:
        await feed.archive.keep(leftovers, history=added)
        feed.mark_edited()


def _queried_state(agent: BaseAgent) -> SessionState:
    conversation, cell = agent.scratchpad, getattr(agent, "_actorkit_cell", None)
    if (session := session_of_query()) is None:
        return conversation.current_state()
    return conversation.state_of(session, oldest_use(cell and cell.turn_loop))


def checked_setup(agent: Agent[object]) -> tuple[Model, Toolbox]:
    resolve_model_names(agent)
    class_name = type(agent).__name__
    if not isinstance(agent.model, Model):
        advice = f'write partial({class_name}, model="provider:name")'
        raise TypeError(f"{class_name} needs a model, and has {agent.model!r}: {advice}")
    agent.model._hide_secrets()
    kinds = {"budget": Budget, "context": ContextPolicy}
    for name, kind in (kinds | ({"summariser": Model} if agent.summariser else {})).items():
        if not isinstance(value := getattr(agent, name), kind):
            raise TypeError(f"{class_name}.{name} must be a {kind.__name__}, not {value!r:.100}")
    if not (isinstance(agent.instructions, str) or callable(agent.instructions)):
        given = f"{agent.instructions!r:.100}"
        raise TypeError(f"{class_name}.instructions must be a str or a method, not {given}")
    agent._actorkit_middleware()
    if not all(isinstance(each, Message) for each in agent.examples):
        raise TypeError(f"{class_name}.examples must be Messages")
    if (alias := vars(agent).get("__orig_class__")) is not None:  # As in `Agent[Verdict](model)`.
        if (cell := getattr(agent, "_actorkit_cell", None)) and cell.turn_loop.inbox.durable:
            raise TypeError(f"a durable agent names its output in a class: class Mine({alias})")
        agent._actorkit_output = _types_of(alias)[0]
    toolbox, format_1 = agent._actorkit_toolbox, is_format_1_turn()
    if toolbox is None or (toolbox.version, toolbox.is_format_1) != (
        tools_version(agent),
        format_1,
    ):
        with building_tools(format_1):
            toolbox = agent._actorkit_toolbox = toolbox_for(agent)
    return agent.model, toolbox


def _types_of(alias: Any) -> tuple[Any, Any]:
    """Return the types of the output and of the deps."""
    origin = get_origin(alias)
    own = (
        (Output, Deps) if origin is Agent else (origin._actorkit_output, origin._actorkit_deps_type)
    )
    return with_arguments_of(alias, own[0]), with_arguments_of(alias, own[1])
