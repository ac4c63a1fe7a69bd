"""One run of a team: it chooses a member, and follows handoffs until a member answers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import anyio

from ...base import run_at_once
from ...core import Ref, router_of, system_time
from ...journal import current_journal
from ..attachments import Attachment
from ..budget import Budget, BudgetMeter, BudgetShare
from ..checks.one_shot import ask_once
from ..context import Context
from ..current import display_name, emit_event, feedback_fields
from ..decisions import Decisions
from ..errors import BadRequest, ModelError
from ..live.feed import Feed
from ..live.steering import count_steering, next_steering
from ..loop.pricing import highest_token_prices
from ..messages import Message
from ..result import Result, StopReason
from .members import new_member, run_member, spawn_member
from .worker import Worker

if TYPE_CHECKING:
    from .team import Team

_LINES_FOR_THE_ROUTER = 6
_ROUTER_INSTRUCTIONS = "Choose the member of the team that should answer the user's last message."


class TeamRun:
    """One run of a team. Its transcript has the prompts and the answers."""

    def __init__(
        self, team: Team, feed: Feed, prompt: str, budget: Budget, attachments: Sequence[Attachment]
    ) -> None:
        self._team, self._feed, self._prompt, self._attachments = team, feed, prompt, attachments
        self._budget, self._meter, self._roster = budget, BudgetMeter(budget), roster_of(team)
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
            ref = await member_ref(team, self._roster[name])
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


def roster_of(team: Team) -> dict[str, Worker]:
    class_name = type(team).__name__
    if not (isinstance(team.members, list | tuple) and team.members):
        raise TypeError(f"{class_name}.members takes a list of agents' classes, or of Workers")
    workers = [each if isinstance(each, Worker) else Worker(each) for each in team.members]
    if len(roster := {each.name: each for each in workers}) < len(workers):
        raise ValueError(f"{class_name} has two members of one name: write Worker(..., name=...)")
    return roster


async def member_ref(team: Team, worker: Worker) -> Ref[Any]:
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
