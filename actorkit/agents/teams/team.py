"""A team of agents that share one conversation, and hand it over to each other."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from typing import Any, Generic

from ...base import ActorCrashed, ActorStopped, Interrupted, run_at_once
from ...codec import resolve_hint
from ...core import handler
from ..attachments import Attachment
from ..base_agent import BaseAgent
from ..budget import Budget
from ..context import Leftovers
from ..conversation import Conversation
from ..current import current_session, own_turn_loop
from ..deps import Deps, DepsAttribute
from ..errors import BadRequest, ModelError, ToolError
from ..live.feed import feed_of
from ..live.steering import discard_steering
from ..live.updates import Approval
from ..messages import Delta, Message
from ..models.model import Model
from ..participant import (
    Participant,
    check_task,
    declare_types,
    run_options,
    run_with_subscribers,
    set_options,
    subscripted_bases,
    with_arguments_of,
    with_deps,
)
from ..result import Ending, Result
from ..run_state import PendingCall
from ..tooling.actions import Action, Toolset, builtin_action, check_tool_name
from ..tooling.format_1 import is_format_1_turn
from .dialogue import Dialogue
from .members import Factory, member_of, new_member
from .team_run import TeamRun, member_ref, roster_of
from .worker import Worker

_MAX_NOTE_LENGTH = 1800

# A member's failure is declared, so that it restarts neither the team nor the other members.
_run_handler = handler(
    timeout=None,
    raises=(ModelError, BadRequest, ActorCrashed, ActorStopped, Interrupted),
    interrupted="commit",
    raised="commit",
)


class Handoff(Toolset):
    """A tool with which an agent hands the conversation to another member of its `Team`.

    A handoff ends the member's run, and the team then asks the other member. So a handoff back to
    the first member cannot deadlock.

    Args:
        to: The name of the other member. The tool is called `transfer_to_` followed by this name.
        description: Tells the model when to hand over.

    Raises:
        ValueError: Providers would not accept the tool's name.
    """

    def __init__(self, to: str, description: str = "") -> None:
        check_tool_name(to)
        check_tool_name(f"transfer_to_{to}")
        self.to, self._description = to, description

    def _actions(self, agent: BaseAgent) -> Iterable[Action]:
        text = f"Hand the conversation to {self.to}. {self._description}".strip()
        return [
            builtin_action(self._transfer, "local", name=f"transfer_to_{self.to}", description=text)
        ]

    async def _transfer(self, call: PendingCall, note: str = "") -> str:
        if len(note) > _MAX_NOTE_LENGTH:
            raise ToolError(
                f"Not handed over: write a note of under {_MAX_NOTE_LENGTH} characters."
            )
        said = call.run.context.shown[-1].text
        call.run.end_with(Ending(f"{note}\n{said}".strip(), None, "handoff", self.to))
        return f"Handed to {self.to}."


class Team(Participant[Dialogue], Generic[Deps]):
    """Agents that share one conversation and one budget. Each is a child with its own context.

    A prompt goes to the member that `route` names. If `route` names nobody, the `router` model
    chooses. Without a router, the prompt goes to the member that spoke last, or at the start to the
    first member. Set each option as a class attribute, or pass it to the constructor. A type, as in
    `Team[Customer]`, is the type of `deps`.

    The members keep their conversations, and the members of a durable team are durable. Each member
    is told what was said while it was away: the last 40 lines, of up to 2,000 characters each. A
    team has sessions as an `Agent` does. It has no `truncate`, `load` or `rewind`. To rewind, ask
    the member.

    Args:
        model: The model of the members that have none of their own.
        members: Agent classes, functions that return agents, or `Worker`s.
        router: A model that chooses a member from the members' descriptions.
        budget: The default limits of each run, for all members together.

    Attributes:
        deps: During a run, what was passed to `run` as `deps`.
    """

    members: Sequence[Factory | Worker] = ()
    router: Model | None = None
    deps = DepsAttribute[Deps]()

    _actorkit_deps_type: Any = Deps  # type: ignore[misc]
    _actorkit_speaks_through_members = True

    def __init__(
        self,
        model: Model | str | None = None,
        *,
        members: Sequence[Factory | Worker] | None = None,
        router: Model | str | None = None,
        budget: Budget | None = None,
    ) -> None:
        set_options(self, model=model, members=members, router=router, budget=budget)

    def __init_subclass__(cls, version: int | None = None, **options: Any) -> None:
        for base in subscripted_bases(cls, Team):
            deps = with_arguments_of(base, base.__origin__._actorkit_deps_type)
            cls._actorkit_deps_type = resolve_hint(deps, cls)
            declare_types(cls, str, cls._actorkit_deps_type)
        super().__init_subclass__(version=version, **options)

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        """Check the members when the team starts. A member is spawned when it is first needed.

        Raises:
            TypeError: `members` is empty or is not a list.
            ValueError: Two members have the same name, or a `Handoff` names an unknown member.

        The method holds nothing, so a cancellation leaves nothing to clean up.
        """
        roster = roster_of(self)
        for name, worker in roster.items():
            for each in getattr(new_member(worker._factory), "tools", ()):
                if isinstance(each, Handoff) and each.to not in roster:
                    raise ValueError(f"{name} hands off to {each.to}, which is not in {[*roster]}")
        yield

    def route(self, prompt: str) -> str | None:
        """Override this method to choose the member for a prompt by a rule of your own.

        Args:
            prompt: The user's message.

        Returns:
            A member's name, or None to let the team choose.
        """
        return None

    @_run_handler
    async def run(
        self,
        prompt: str,
        *,
        budget: Budget | None = None,
        attachments: Sequence[Attachment] = (),
        deps: Deps | None = None,
    ) -> Result[str]:
        """Let the members work on the prompt, until one of them ends without a handoff.

        Args:
            prompt: The user's message.
            budget: The limits of this run. The default is the team's `budget`.
            attachments: Images, PDFs and audio for the model, of at most 20 MB together. Each
                member that works on the prompt gets them.
            deps: Data for this run, such as the user. Every member gets it.

        Returns:
            The result, whose output is always text. A member's typed answer is given as JSON.

        Raises:
            ModelError: A member's model failed, even after its retries and its fallback.
            ActorCrashed: A member crashed.
            ValueError: The prompt or the budget is invalid, or the chosen member does not exist.
            RuntimeError: The team was not spawned.

        Cancelling the caller interrupts the run, unless the team is durable. Interrupting the team
        also interrupts the working member, and both keep what has been said. A durable member never
        resumes that task, even if it was not running at the time.
        """
        if own_turn_loop(self) is None:
            raise RuntimeError("a Team has children, so it must be spawned")
        feed, result = feed_of(self), None
        check_task(prompt, budget := self.budget if budget is None else budget, attachments)
        if is_format_1_turn() and current_session() != self.scratchpad.session:
            # The first release kept the conversation of only one session.
            self.scratchpad = Dialogue(session=current_session())
        await feed.archive.keep(self.scratchpad.enter_session())
        feed.begin_run(run := TeamRun(self, feed, prompt, budget, attachments))
        try:
            with with_deps(self, deps):
                result = await run.execute()
            return result
        finally:
            await feed.archive.keep(run_at_once(run.context.save()))
            feed.end_run(result)

    @_run_handler
    async def run_stream(
        self,
        prompt: str,
        *,
        budget: Budget | None = None,
        attachments: Sequence[Attachment] = (),
        deps: Deps | None = None,
    ) -> AsyncIterator[Delta | Message | Approval | Result[str]]:
        """Call `run`, and stream the updates of the working member, as `Agent.run_stream` does.

        Args:
            prompt: The user's message.
            budget: The limits of this run. The default is the team's `budget`.
            attachments: Images, PDFs and audio for the model, as for `run`.
            deps: Data for this run, as for `run`.

        Yields:
            A `Delta` for each piece of text, each finished `Message`, an `Approval` for each call
            that needs approval, and finally the `Result`.

        Raises:
            RuntimeError: The method was called directly, instead of through `ref.stream`.

        If the reader leaves or is cancelled, the run is interrupted as `run` describes. A durable
        team finishes the run anyway.
        """
        yield await run_with_subscribers(self, prompt, run_options(budget, attachments), deps)

    @handler
    async def reset(self) -> None:
        """Begin a new conversation, for the team and for each member.

        If the message has a session, only that session is reset. Otherwise all sessions are reset.

        If the caller is cancelled, some members may already have been reset, so send the message
        again. A durable team finishes the turn anyway.
        """
        dialogue, all_sessions = self.scratchpad, current_session() is None
        await discard_steering(self, all_sessions=all_sessions)
        leftovers = dialogue.enter_session()
        cleared = [dialogue, *(dialogue.other_sessions.values() if all_sessions else ())]
        for worker in roster_of(self).values():
            if any(worker.name in each.heard or worker.name == each.speaker for each in cleared):
                member = await member_ref(self, worker)
                await member.ask(type(member_of(member)).reset)
        blobs = self._actorkit_conversation().clear(all_sessions=all_sessions)
        await feed_of(self).archive.keep(Leftovers(blobs=[*leftovers.blobs, *blobs]))
        feed_of(self).mark_edited(all_sessions=all_sessions)
        dialogue.clear(all_sessions=all_sessions)

    def _actorkit_conversation(self) -> Conversation:
        return self.scratchpad.conversation or Conversation()

    def _actorkit_members(self) -> dict[str, Factory]:
        return {name: worker._factory for name, worker in roster_of(self).items()}
