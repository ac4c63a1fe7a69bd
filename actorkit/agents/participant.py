"""The base class of `Agent` and `Team`, and the streaming of their runs."""

from __future__ import annotations

import inspect
import math
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FunctionType
from typing import Any, ClassVar, TypedDict, TypeVar, get_args, get_origin

import anyio

from ..actors import Actor, keep_own_names
from ..codec import TypeHint, substitute
from ..core import (
    Signal,
    TurnLoop,
    async_query,
    cell_of,
    declaration_of,
    handler,
    logger,
    may_be_hidden,
    query,
)
from .attachments import Attachment, check_together
from .budget import Budget
from .conversation import Conversation
from .current import own_turn_loop
from .deps import using_deps
from .errors import BadRequest
from .ledger import usage_of
from .live.pending import ApprovalDecision, accept_decision, pending_approvals
from .live.reading import (
    Updates,
    read_transcript,
    read_updates,
    wait_for_catch_up,
    with_json_outputs,
)
from .live.updates import Approval, Transcript
from .messages import Delta, Message
from .models.model import Model
from .models.provider import resolve_model_names
from .result import Result
from .usage import Usage

S = TypeVar("S")

# A durable run must not depend on its reader, so it waits at most this many seconds in total.
_MAX_READER_WAIT = 10


class Participant(Actor[S]):
    approval: ClassVar[Signal[bool]] = Signal("tool-approval", bool)
    """A signal that decides a call, as a simpler alternative to `decide`.

    Send it to the actor at `approval.agent`: `ref.signal(Agent.approval, True, id=approval.id)`.
    """
    model: Model | None = None
    budget: Budget = Budget()

    # Private names have a prefix, so that they cannot clash with the names in a user's subclass.
    _actorkit_run_handlers: ClassVar[tuple[str, ...]] = ("run", "run_stream")
    """The handlers whose turns OpenTelemetry shows as an agent's run."""
    _actorkit_parent_agent: Participant[Any] | None = None
    _actorkit_subscribers: Subscribers | None = None
    # If true, this actor's tasks end when the parent's turn that sent them ends.
    _actorkit_works_for_parent = False
    _actorkit_speaks_through_members = False
    _actorkit_has_cancelled_approval = False
    """Whether a wait for approval has been cancelled, in this actor or below it."""
    _actorkit_deps: object = None
    """The deps of the run in progress, for the workers and members."""

    def __init_subclass__(cls, **options: Any) -> None:
        keep_own_names(cls, ("deps", "load", "middleware", "transcript", "truncate"))
        run, stream = (declaration_of(getattr(cls, it, None)) for it in ("run", "run_stream"))
        if run and stream and not set(run.raises) <= set(stream.raises):
            _copy_handler(cls, "run_stream", {}, run.raises)  # It calls `run`.
        # Without the options of the `run` that it replaces, an interrupted run would be rolled
        # back, and the agent would forget what it has done.
        for name in ("run", "run_stream"):
            methods = dict.fromkeys(vars(base).get(name) for base in cls.__mro__)
            declarations = [*filter(None, map(declaration_of, methods))]
            for base, own in reversed([*zip(declarations[1:], declarations, strict=False)]):
                own.inherit_options(base)
        super().__init_subclass__(**options)

    def _actorkit_conversation(self) -> Conversation:
        raise NotImplementedError

    def _actorkit_members(self) -> dict[str, Callable[[], Participant[Any]]]:
        """Return the factories of the children that live as long as this actor, by name."""
        return {}

    @query
    def usage(self) -> Usage:
        """Return all that this actor and its team have ever spent. A rollback does not lower it."""
        return usage_of(self._actorkit_cell.turn_loop)

    @query
    def approvals(self) -> list[Approval]:
        """Return the calls that are waiting for approval, in this actor and in its team.

        The list covers all sessions.
        """
        return list(pending_approvals(self._actorkit_cell))

    @may_be_hidden
    @async_query
    async def transcript(self, limit: int = 100, before: str | None = None) -> Transcript:
        """Return what a chat window shows. It is answered at once, even during a run.

        Choose a session with `ref.options(session=...)`. After a restart, the run in progress is
        rebuilt from its recorded calls, and this query waits for that for at most two seconds. A
        reply that was cut off is then written again from its start.

        Args:
            limit: The largest number of messages, at most 10,000. The latest are returned.
            before: The `id` of a message. Only earlier messages are returned, for the next page.

        Returns:
            The messages, and the state of the run in progress.

        Raises:
            ValueError: `limit` or `before` is invalid.

        The query changes nothing in the store, so a cancellation leaves nothing behind.
        """
        [transcript] = (await read_transcript(cell_of(self), limit, before)).items
        assert isinstance(transcript, Transcript)
        return transcript

    @async_query
    async def _actorkit_updates(
        self, epoch: str | None, position: int, limit: int, as_json: bool
    ) -> Updates:
        updates = await read_updates(self, epoch, position, limit)
        return with_json_outputs(updates) if as_json else updates

    @async_query
    async def _actorkit_decide(self, id: str, decision: ApprovalDecision) -> bool:
        await wait_for_catch_up(self._actorkit_cell)
        return await accept_decision(self._actorkit_cell, id, decision)

    async def request_approval(self, approval: Approval) -> None:
        """Override this method to notify whoever approves calls.

        The method runs as a tool call, so a durable turn that runs again does not repeat it once it
        has finished. By default, a worker or a team member passes the request to its parent, and
        any other agent logs a warning. If this method raises an error, the call fails without
        waiting for a decision, and the model is shown the error.

        Args:
            approval: The call that is waiting.

        If the run is interrupted, this method is cancelled, and the call stops waiting.
        """
        if self._actorkit_parent_agent is not None:
            await self._actorkit_parent_agent.request_approval(approval)
        else:
            logger.warning("%s waits for approval %s", approval.agent, approval.id)


def set_options(participant: Participant[Any], **options: object) -> None:
    vars(participant).update({name: value for name, value in options.items() if value is not None})
    resolve_model_names(participant)


def check_task(prompt: object, budget: object, attachments: Sequence[Attachment] = ()) -> None:
    if not (isinstance(prompt, str) and prompt.strip()):
        raise BadRequest(f"a prompt is text that is not blank, not {prompt!r:.100}")
    if not isinstance(budget, Budget):
        raise BadRequest(f"budget takes a Budget(...), not {budget!r:.100}")
    is_sequence = isinstance(attachments, list | tuple)
    if not (is_sequence and all(isinstance(each, Attachment) for each in attachments)):
        raise BadRequest(f"attachments takes a list of Attachments, not {attachments!r:.100}")
    try:
        check_together(attachments)
    except ValueError as error:
        raise BadRequest(str(error)) from None


class RunOptions(TypedDict, total=False):
    budget: Budget | None
    attachments: Sequence[Attachment]
    deps: object


def run_options(budget: Budget | None, attachments: Sequence[Attachment]) -> RunOptions:
    # A subclass's own `run` may have no parameter for attachments.
    return {"budget": budget, "attachments": attachments} if attachments else {"budget": budget}


class Subscribers:
    """Sends the updates of a run to the reader of its stream."""

    def __init__(self, turn_loop: TurnLoop) -> None:
        self._turn_loop = turn_loop
        self._seconds_left = _MAX_READER_WAIT if turn_loop.inbox.durable else math.inf

    async def send_delta(self, delta: Delta) -> None:
        # Wait for the reader, so that an interrupted run keeps only the text that was seen.
        if self._seconds_left <= 0:
            return self._turn_loop.committer.push_chunk(delta)
        began = anyio.current_time()
        with anyio.move_on_after(self._seconds_left):
            await self._turn_loop.committer.send_chunk(delta)
        self._seconds_left -= anyio.current_time() - began

    def push(self, update: Message | Approval) -> None:
        self._turn_loop.committer.push_chunk(update)


@contextmanager
def with_deps(participant: Participant[Any], given: object) -> Iterator[None]:
    parent, outer = participant._actorkit_parent_agent, participant._actorkit_deps
    with using_deps(given, parent and parent._actorkit_deps) as participant._actorkit_deps:
        try:
            yield
        finally:
            participant._actorkit_deps = outer


async def run_with_subscribers(
    participant: Any, prompt: str, options: RunOptions, deps: object
) -> Result[Any]:
    """Call the participant's `run`, which may be a subclass's, and stream its updates."""
    # Updates are sent straight to the reader, because a cancel scope must not span a `yield`.
    turn_loop = own_turn_loop(participant)
    declared = turn_loop and turn_loop.message and turn_loop.message.handler
    if not (turn_loop and declared and declared.function.__module__.startswith(__package__)):
        raise RuntimeError(
            "run_stream is read only through ref.stream. To do more around a run, override `run`,"
            " which run_stream calls"
        )
    parameters = inspect.signature(participant.run).parameters
    if deps is not None and "deps" in parameters:
        options["deps"] = deps
    if options["budget"] is None and "budget" not in parameters:
        del options["budget"]
    participant._actorkit_subscribers = Subscribers(turn_loop)
    try:
        with with_deps(participant, deps):
            result: Result[Any] = await participant.run(prompt, **options)
            return result
    finally:
        participant._actorkit_subscribers = None


def subscripted_bases(cls: type, root: type) -> Iterator[Any]:
    """Yield the bases that derive from `root` and have type arguments, such as `Agent[int]`."""
    for base in vars(cls).get("__orig_bases__", ()):
        if isinstance(origin := get_origin(base), type) and issubclass(origin, root):
            yield base


def with_arguments_of(base: Any, hint: TypeHint) -> Any:
    """Replace the type variables in a hint by the type arguments of a subscripted base."""
    arguments = dict(zip(base.__origin__.__parameters__, get_args(base), strict=True))
    return substitute(hint, arguments)


def declare_types(cls: type, output: Any, deps: Any) -> None:
    """Give the class its own `run` and `run_stream`, whose annotations name these types.

    A message and its reply are stored according to the annotations of their handler.
    """
    generic: Any = Result
    iterator: Any = AsyncIterator
    result = generic[output]
    returns = {"run": result, "run_stream": iterator[Delta | Message | Approval | result]}
    for name, kind in returns.items():
        _copy_handler(cls, name, {"return": kind, "deps": _optional(deps)}, ())


def _copy_handler(
    cls: type, name: str, annotations: dict[str, object], raises: tuple[type[Exception], ...]
) -> None:
    """Give the class its own copy of a handler of ours. `__init_subclass__` adds its options."""
    inherited = getattr(cls, name)
    if inherited.__module__.startswith(f"{__package__}."):  # The user has not replaced it.
        own = FunctionType(inherited.__code__, inherited.__globals__, name)
        own.__kwdefaults__ = inherited.__kwdefaults__
        own.__qualname__ = f"{cls.__qualname__}.{name}"
        own.__annotations__ = inherited.__annotations__ | annotations
        setattr(cls, name, handler(raises=raises)(own))


def _optional(kind: Any) -> object:
    return Any if kind is Any else None if kind is None else kind | None
