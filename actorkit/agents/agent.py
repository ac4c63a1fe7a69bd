from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, get_args, get_origin

from ..codec import resolved, substitute
from ..core import handler, query
from .approvals import Approval
from .budget import Budget
from .current import current_session, emit_event, own_turn_loop
from .errors import BadRequest, ModelError
from .loop import history, recovery
from .loop.context import Context, ContextPolicy
from .loop.conversation import Conversation, Notes
from .loop.run import AgentRun
from .messages import Delta, Message
from .models.model import Model
from .participant import Participant, check_task, run_with_subscribers, set_options
from .result import Result
from .tooling.actions import Aid, Toolset
from .tooling.toolbox import Toolbox, tools_version

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    Output = TypeVar("Output", default=str, covariant=True)
else:
    from typing import TypeVar

    Output = TypeVar("Output", covariant=True)

Tools = Sequence[Callable[..., Any] | Toolset]

# A run is bounded by its budget. However it ends, what it has done and said stays known.
_run_handler = handler(
    timeout=None, raises=(ModelError, BadRequest), interrupted="commit", raised="commit"
)


class Agent(Participant[Conversation], Generic[Output]):
    """An actor whose scratchpad is a conversation with a model that calls tools.

    Set the options in the class, or pass them to the constructor. `class Triage(Agent[Verdict])`
    answers with a checked `Verdict` instead of text.
    """

    instructions: str = ""
    tools: Tools = ()
    examples: Sequence[Message] = ()
    """Exchanges that come before the conversation, in every request."""
    context: ContextPolicy = ContextPolicy()
    summariser: Model | None = None
    memory: Sequence[Aid] = ()
    """Any of `Recall`, `SharedSession` and `Prefetch`, from `actorkit.memory`."""

    _actorkit_output: Any = str
    _actorkit_toolbox: Toolbox | None = None

    def __init__(
        self,
        model: Model | None = None,
        *,
        instructions: str | None = None,
        tools: Tools | None = None,
        examples: Sequence[Message] | None = None,
        budget: Budget | None = None,
        context: ContextPolicy | None = None,
        summariser: Model | None = None,
        memory: Sequence[Aid] | None = None,
    ) -> None:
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
        )

    def __init_subclass__(cls, **options: Any) -> None:
        for base in vars(cls).get("__orig_bases__", ()):
            if isinstance(origin := get_origin(base), type) and issubclass(origin, Agent):
                cls._actorkit_output = resolved(_output_of(base), cls)
                _declare_output(cls)
        super().__init_subclass__(**options)

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        checked_setup(self)  # So that `spawn` raises what is wrong, and not the first run.
        yield

    @_run_handler
    async def run(self, prompt: str, *, budget: Budget | None = None) -> Result[Output]:
        """Work on the prompt until there is an answer, or the budget is spent.

        Raises `ModelError` if the model fails for good.
        """
        check_task(prompt, budget := self.budget if budget is None else budget)
        if not hasattr(self, "scratchpad"):  # It was not spawned.
            self.scratchpad = Conversation()
        if (session := current_session()) != self.scratchpad.session:
            self.scratchpad = Conversation(session=session)
        return await AgentRun(self, *checked_setup(self), budget).execute(prompt)

    @_run_handler
    async def run_stream(
        self, prompt: str, *, budget: Budget | None = None
    ) -> AsyncIterator[Delta | Message | Approval | Result[Output]]:
        """`run`, with the text as it comes, each finished message, and last the result."""
        yield await run_with_subscribers(self, partial(self.run, prompt, budget=budget))

    def allowed_tools(self) -> Collection[str] | None:
        """Override this to name the tools that may be called in the next step. None allows all."""
        return None

    @handler(raises=BadRequest)
    async def rewind(self, reason: str = "the user asked for it.") -> bool:
        """Go back to the last mark, with a note of the reason. False if no mark is left."""
        if not isinstance(reason, str):
            raise BadRequest(f"the reason is text, not {reason!r:.100}")
        context = Context(self.scratchpad, history.recorder(own_turn_loop(self)))
        if has_rewound := recovery.rewind(context, reason):
            context.save()
            emit_event(self, "recovery", "returned")
        return has_rewound

    @handler
    async def reset(self) -> None:
        """Begin a new conversation. The usage and the stored history stay."""
        self.scratchpad = Conversation()

    @query
    def conversation(self) -> list[Message]:
        """What the model would be shown, as of the last run that has ended."""
        return Context(self.scratchpad).shown

    @query
    def notes(self) -> Notes:
        return self.scratchpad.view.notes

    @handler(raises=BadRequest)
    async def history(self, limit: int = 1000, *, skip: int = 0) -> list[Message]:
        """A durable agent's last messages, whole and in order, but for the newest `skip`."""
        turn_loop = own_turn_loop(self)
        if turn_loop is None or not turn_loop.inbox.durable:
            raise BadRequest("only a durable agent keeps its history: ask for its conversation")
        if not all(isinstance(count, int) and count >= 0 for count in (limit, skip)):
            raise BadRequest(f"limit and skip are counts, not {limit!r} and {skip!r}")
        return await history.read(turn_loop, limit, skip)


def checked_setup(agent: Agent[object]) -> tuple[Model, Toolbox]:
    class_name = type(agent).__name__
    if not isinstance(agent.model, Model):
        advice = f"write partial({class_name}, model=OpenAIModel(...))"
        raise TypeError(f"{class_name} needs a model, and has {agent.model!r}: {advice}")
    agent.model._hide_secrets()
    kinds = {"instructions": str, "budget": Budget, "context": ContextPolicy}
    for name, kind in (kinds | ({"summariser": Model} if agent.summariser else {})).items():
        if not isinstance(value := getattr(agent, name), kind):
            raise TypeError(f"{class_name}.{name} must be a {kind.__name__}, not {value!r:.100}")
    if not all(isinstance(each, Message) for each in agent.examples):
        raise TypeError(f"{class_name}.examples must be Messages")
    if (alias := vars(agent).get("__orig_class__")) is not None:  # As in `Agent[Verdict](model)`.
        if (cell := getattr(agent, "_actorkit_cell", None)) and cell.turn_loop.inbox.durable:
            raise TypeError(f"a durable agent names its output in a class: class Mine({alias})")
        agent._actorkit_output = _output_of(alias)
    if agent._actorkit_toolbox is None or agent._actorkit_toolbox.version != tools_version(agent):
        agent._actorkit_toolbox = Toolbox(agent)
    return agent.model, agent._actorkit_toolbox


def _output_of(alias: Any) -> Any:
    origin = get_origin(alias)
    given = dict(zip(origin.__parameters__, get_args(alias), strict=True))
    return substitute(given[Output] if origin is Agent else origin._actorkit_output, given)


def _declare_output(cls: type[Agent[object]]) -> None:
    """A reply is stored by its handler's annotation, which must therefore name the real type."""

    async def run(
        self: Agent[Output], prompt: str, *, budget: Budget | None = None
    ) -> Result[Output]:
        return await Agent.run(self, prompt, budget=budget)

    async def run_stream(
        self: Agent[Output], prompt: str, *, budget: Budget | None = None
    ) -> AsyncIterator[Result[Output]]:
        yield await run_with_subscribers(self, partial(self.run, prompt, budget=budget))

    generic: Any = Result
    result = generic[cls._actorkit_output | None]  # After a handoff there is no output.
    updates: Any = AsyncIterator
    returns = {run: result, run_stream: updates[Delta | Message | Approval | result]}
    for function, kind in returns.items():
        if getattr(cls, function.__name__).__module__ == __name__:  # The user has not replaced it.
            function.__annotations__["return"] = kind
            function.__qualname__ = f"{cls.__qualname__}.{function.__name__}"
            function.__doc__ = getattr(Agent, function.__name__).__doc__
            setattr(cls, function.__name__, _run_handler(function))
