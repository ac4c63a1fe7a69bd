"""A team of agents that share one conversation, and hand it over to each other."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from typing import Any, Generic, Literal, get_args, get_origin

import anyio

from ...base import ActorCrashed, ActorStopped, Interrupted, run_at_once
from ...codec import resolve_hint, substitute
from ...core import Ref, handler, router_of, system_time
from ...journal import current_journal
from ..attachments import Attachment
from ..base_agent import BaseAgent
from ..budget import Budget, BudgetMeter, BudgetShare
from ..checks.one_shot import ask_once
from ..context import Context, Leftovers
from ..conversation import Conversation
from ..current import current_session, display_name, emit_event, feedback_fields, own_turn_loop
from ..decisions import Decisions
from ..deps import Deps, DepsAttribute
from ..errors import BadRequest, ModelError, ToolError
from ..live.feed import Feed, feed_of
from ..live.steering import count_steering, discard_steering, next_steering
from ..live.updates import Approval
from ..loop.pricing import highest_token_prices
from ..messages import Delta, Message
from ..models.model import Model
from ..participant import (
    Participant,
    check_task,
    declare_types,
    run_options,
    run_with_subscribers,
    set_options,
    with_deps,
)
from ..result import Ending, Result, StopReason
from ..run_state import PendingCall
from ..tooling.actions import Action, Toolset, builtin_action, check_tool_name
from ..tooling.format_1 import is_format_1_turn
from .dialogue import Dialogue
from .members import Factory, member_of, new_member, run_member, spawn_member
from .worker import Worker

_LINES_FOR_THE_ROUTER = 6
_MAX_NOTE_LENGTH = 1800
_ROUTER_INSTRUCTIONS = "Choose the member of the team that should answer the user's last message."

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
        for base in vars(cls).get("__orig_bases__", ()):
            if isinstance(origin := get_origin(base), type) and issubclass(origin, Team):
                given = dict(zip(origin.__parameters__, get_args(base), strict=True))  # type: ignore[attr-defined]
                cls._actorkit_deps_type = resolve_hint(
                    substitute(origin._actorkit_deps_type, given), cls
                )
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
        roster = _roster_of(self)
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
        feed.begin_run(run := _TeamRun(self, feed, prompt, budget, attachments))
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
        for worker in _roster_of(self).values():
            if any(worker.name in each.heard or worker.name == each.speaker for each in cleared):
                member = await _member_ref(self, worker)
                await member.ask(type(member_of(member)).reset)
        blobs = self._actorkit_conversation().clear(all_sessions=all_sessions)
        await feed_of(self).archive.keep(Leftovers(blobs=[*leftovers.blobs, *blobs]))
        feed_of(self).mark_edited(all_sessions=all_sessions)
        dialogue.clear(all_sessions=all_sessions)

    def _actorkit_conversation(self) -> Conversation:
        return self.scratchpad.conversation or Conversation()

    def _actorkit_members(self) -> dict[str, Factory]:
        return {name: worker._factory for name, worker in _roster_of(self).items()}


class _TeamRun:
    """One run of a team. Its transcript has the prompts and the answers."""

    def __init__(
        self, team: Team, feed: Feed, prompt: str, budget: Budget, attachments: Sequence[Attachment]
    ) -> None:
        self._team, self._feed, self._prompt, self._attachments = team, feed, prompt, attachments
        self._budget, self._meter, self._roster = budget, BudgetMeter(budget), _roster_of(team)
        # A team has only a transcript and no view, so there are no messages to load.
        self.context = run_at_once(Context.load(team._actorkit_conversation()))
        self.context.on_message = feed.publish
        self._is_waiting = False

    def is_catching_up(self) -> bool:
        return not self._is_waiting

    async def execute(self) -> Result[str]:
        team, meter, prompt, dialogue = self._team, self._meter, self._prompt, self._team.scratchpad
        start = Decisions("team run", prompt)
        name = await start.decide_by("first member", self._choose_first_member)
        is_first = True
        while True:
            step = Decisions("team step", name)
            is_recorded = step.has("share of the budget")
            share = step.decide("share of the budget", meter.share(), BudgetShare)
            if not isinstance(share, Budget):
                return _result(team, prompt, "", share, meter, display_name(team))
            if name not in self._roster:
                raise BadRequest(
                    f"{display_name(team)} has no member {name!r}, only {[*self._roster]}"
                )
            meter.annotate_trace()
            ref = await _member_ref(team, self._roster[name])
            self.context.time = step.decide("time", round(system_time(), 3))
            await self._take_steering(step, is_recorded)
            briefing = _briefing(dialogue.missed_by(name), prompt, is_first)
            dialogue.speaker = name
            if not is_first:
                result = await self._run_member(ref, briefing, share)
            elif _refuses_the_prompt(result := await self._run_first_member(ref, briefing, share)):
                return _result(team, prompt, result.text, "refused", meter, ref.path)
            is_first = False
            meter.add_run(result)
            meter.update_step_limit(result.steps > 1)
            verb = f" hands over to {result.handoff}" if result.handoff else ""
            dialogue.say(f"{name}{verb}: {result.text}")
            dialogue.heard[name] = dialogue.said
            if result.handoff is None:
                self.context.time = round(system_time(), 3)
                self.context.register(Message("assistant", result.text))
                # A member with a single step cannot know that this step was the team's last.
                ran_out = result.stop_reason == "answered" and meter.steps_left() < 1 < meter.steps
                reason = "steps" if ran_out else result.stop_reason
                return _result(team, prompt, result.text, reason, meter, ref.path)
            name = result.handoff

    async def _run_first_member(
        self, ref: Ref[Any], briefing: str, share: Budget
    ) -> Result[object]:
        """A prompt that the member's middleware refuses is not kept, so no other member sees it."""
        self._feed.has_taken_prompt, result = True, None
        id = self.context.register(Message("user", self._prompt, attachments=self._attachments))
        try:
            result = await self._run_member(ref, briefing, share)
            return result
        finally:
            if result is not None and _refuses_the_prompt(result):
                self.context.cut_transcript(id)
                self._feed.invalidate()
            else:
                self._team.scratchpad.say(f"user: {self._prompt}")

    async def _run_member(self, ref: Ref[Any], briefing: str, share: Budget) -> Result[object]:
        journal, subscribers = current_journal(), self._team._actorkit_subscribers
        self._is_waiting = journal is None or not any(journal.reachable_results())
        try:
            return await run_member(ref, briefing, share, self._attachments, subscribers)
        except anyio.get_cancelled_exc_class():
            if (text := "".join(self._feed.partial)).strip():
                self.context.register(Message("assistant", text, status="interrupted"))
            raise

    async def _take_steering(self, step: Decisions, is_recorded: bool) -> None:
        turn_loop, place = self._team._actorkit_cell.turn_loop, self.context.next_id()
        for _ in range(count_steering(turn_loop, step, place, is_recorded)):
            text = await next_steering(self._team)
            self._team.scratchpad.say(f"user: {text}")
            self.context.register(Message("user", text))

    async def _choose_first_member(self) -> str:
        team, roster, prompt = self._team, self._roster, self._prompt
        if (name := team.route(prompt)) is not None:
            return name
        last = team.scratchpad.speaker
        default = last if last is not None and last in roster else next(iter(roster))
        share = self._meter.share(final_input=0)
        if team.router is None or len(roster) == 1 or not isinstance(share, Budget):
            return default
        self._check_the_members()
        members = "\n".join(f"{each.name}: {each.description}" for each in roster.values())
        lines = [*team.scratchpad.lines[-_LINES_FOR_THE_ROUTER:], f"user: {prompt}"]
        names: Any = Literal.__getitem__(tuple(roster))
        instructions = f"{_ROUTER_INSTRUCTIONS}\n{members}"
        try:
            return str(
                await ask_once(
                    team.router, instructions, "\n".join(lines), names, share, self._meter
                )
            )
        except ModelError:
            emit_event(team, "route", "failed")
            return default

    def _check_the_members(self) -> None:
        """Check the members' prices and the attachments before the router is paid."""
        if self._budget.cost is None and not self._attachments:
            return
        members = (new_member(each._factory) for each in self._roster.values())
        models = [*filter(None, (member.model or self._team.model for member in members))]
        for model in models if self._budget.cost is not None else ():
            highest_token_prices(model, None)
        if models and not any(model._actorkit_can_take(self._attachments) for model in models):
            models[0]._actorkit_first_to_accept(self._attachments)


def _refuses_the_prompt(result: Result[object]) -> bool:
    return result.stop_reason == "refused" and not result.usage.requests


def _roster_of(team: Team) -> dict[str, Worker]:
    class_name = type(team).__name__
    if not (isinstance(team.members, list | tuple) and team.members):
        raise TypeError(f"{class_name}.members takes a list of agents' classes, or of Workers")
    workers = [each if isinstance(each, Worker) else Worker(each) for each in team.members]
    if len(roster := {each.name: each for each in workers}) < len(workers):
        raise ValueError(f"{class_name} has two members of one name: write Worker(..., name=...)")
    return roster


async def _member_ref(team: Team, worker: Worker) -> Ref[Any]:
    # A member is spawned when it is first needed.
    runtime, path = team._actorkit_cell.turn_loop.runtime, f"{team.ref.path}/{worker.name}"
    if router_of(runtime).can_reach(path):
        return Ref(runtime, path)
    return await spawn_member(team, worker._factory, worker.name, "transient")


def _result(
    team: Team, prompt: str, text: str, reason: StopReason, meter: BudgetMeter, agent: str
) -> Result[str]:
    emit_event(team, "run", reason)
    meter.annotate_trace()
    return Result(
        text,
        text,
        reason,
        meter.usage,
        meter.steps,
        meter.seconds,
        agent,
        None,
        *feedback_fields(prompt),
    )


def _briefing(missed: list[str], prompt: str, is_first: bool) -> str:
    if not missed:
        return prompt
    news = "\n".join(["Meanwhile, in this conversation:", *missed])
    return f"{news}\n\nThe user {'now says' if is_first else 'has asked'}:\n{prompt}"
