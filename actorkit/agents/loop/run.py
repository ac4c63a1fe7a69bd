"""The loop: ask the model, make its calls, and show it their results."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial
from hashlib import blake2b
from itertools import chain
from typing import TYPE_CHECKING, Any, Literal

import anyio
import attrs

from ...base import ReplayDiverged, stored_as
from ...core import logger
from ...journal import current_journal, entered, traits_of_tools
from ...waitgraph import current_wait_node
from ..budget import Budget, Meter
from ..current import about, own_turn_loop, report, title_of
from ..decisions import Decisions
from ..errors import ContextOverflow, ModelError, NoAnswer, ToolError
from ..messages import Delta, Message, Reply, Request, ToolCall, Usage, note, tokens_in, tokens_of
from ..models.model import Model
from ..result import Ending, Result, StopReason
from ..tooling.answers import FINAL_ANSWER
from ..tooling.toolbox import Toolbox
from . import history
from .aid import dispensable
from .calls import Call, calls_of, carry_out, close, tidied
from .context import Context, ContextPolicy
from .fitting import Fitting
from .recovery import Failure, Recovery

if TYPE_CHECKING:
    from ..agent import Agent

_LEAST_ANSWER = 16
_WHY = {
    "steps": "This is your last step.",
    "tokens": "Your tokens are nearly spent.",
    "time": "Your time is nearly up.",
    "stuck": "The same failure keeps coming back.",
}


@stored_as("_Step")
@attrs.frozen
class _Step(Request):
    """A re-run knows it by its `course`: the prompt, the replies, and which calls succeeded.

    A deploy may change the instructions, the tools or how results are cut while a call waits for
    approval, and the replies that led to that call must stand.
    """

    course: str = ""

    def _actorkit_hints(self, model: str) -> dict[str, str]:
        return {}  # A deploy may also change the model.

    def _actorkit_identity(self) -> str:
        return self.course


@stored_as("RunSettings")
@attrs.frozen
class _Settings:
    """The settings that the loop's choices depend on. Each durable step keeps its own."""

    budget: Budget
    policy: ContextPolicy
    window: int
    max_tokens: int
    preamble: int
    """The tokens of the instructions, the tools and the examples."""


class AgentRun:
    def __init__(
        self,
        agent: Agent[Any],
        model: Model,
        toolbox: Toolbox,
        budget: Budget,
        record: Callable[[Message], object] | None = None,
    ) -> None:
        self.agent, self.model, self.toolbox, self.policy = agent, model, toolbox, agent.context
        self.meter, self.turn_loop = Meter(budget), own_turn_loop(agent)
        self._record = record or history.recorder(self.turn_loop)
        self._whole: Message | None = None
        self.clock = current_wait_node().loop.time
        self.context = context = Context(agent.scratchpad, self._on_message)
        context.window = model.window
        context.preamble = tokens_in(agent.instructions) + toolbox.tokens
        context.preamble += sum(map(tokens_of, agent.examples))
        self._settings = self._own_settings = _Settings(
            budget, self.policy, model.window, model.max_tokens, context.preamble
        )
        self.decisions: Decisions
        self.task: int | None = None
        self.seconds_for_tools = 0.0
        self.answers: dict[str, dict[str, Ending | None]] = {}
        """By worker, and by the id of the call. None if it failed."""
        self._fitting = Fitting(self)
        self._ending: Ending | None = None
        self._pieces: list[str] = []
        self._last_text = ""
        self._began = 0.0
        self._seen: set[tuple[str, str, int]] = set()
        self._allowed: Collection[str] | None = None
        self._said_what_is_allowed = -1
        self._insists = self._is_capped = self._is_step_recorded = False
        self._course = blake2b(digest_size=16)

    async def to_its_end(self, prompt: str) -> Result[Any]:
        if self.turn_loop is not None or (journal := current_journal()) is None:
            return await self._run(prompt)
        # Other agents that were not spawned may run in the same turn, so each gets its own lane.
        hints = {"model": self.model.name, "instructions": self.agent.instructions}
        traits = traits_of_tools(self.toolbox.bound_objects(), hints)
        try:
            step = await journal.match_call("agent without an actor", prompt, traits=traits)
        except ReplayDiverged as error:
            raise ReplayDiverged(
                f"{journal.path}: this turn runs again, and cannot tell whether a recorded"
                f" run with this prompt belongs to this {title_of(self.agent)}. If its tools are"
                " still the same, give each a record_name. If several agents run at once, put each"
                " in a named_branch"
            ) from error
        journal.record_note(step)
        with entered(journal.branch_place(step.id)):
            return await self._run(prompt)

    async def _run(self, prompt: str) -> Result[Any]:
        context, before = self.context, self.context.view()
        context.set_mark()
        recall = partial(self._recall, prompt)
        for text in await Decisions("agent run", prompt).keep_result("recalled notes", recall):
            context.add(note(text))
        self.task = context.add(Message("user", prompt))
        self._course.update(ascii(prompt).encode())
        try:
            ending = await self._take_steps()
        except ModelError:
            if not self.meter.steps:  # So that asking again does not ask twice.
                context.go_to(before)
            raise
        finally:
            context.save()
            self._show_budget()
        result = self._result_of(ending, prompt)
        for aid in self.agent.memory:
            with dispensable(self, aid):
                await aid._after(result)
        return result

    async def _recall(self, prompt: str) -> list[str]:
        """Each kind of memory sees the notes of those before it, as the model will."""
        shown, texts = self.context.shown, []
        for aid in self.agent.memory:
            with dispensable(self, aid):
                if text := await aid._before(self, prompt):
                    texts.append(text)
                    shown.append(note(text))
        del shown[len(shown) - len(texts) :]
        return texts

    def course(self) -> str:
        return self._course.hexdigest()

    def end_with(self, ending: Ending) -> None:
        """Of the calls in one reply that would end the run, the first wins."""
        if self._ending is not None:
            raise ToolError("Ignored: an earlier call in this reply has ended your turn.")
        self._ending = ending

    def warn(self, name: str, text: str) -> None:
        logger.warning("%s: %r", title_of(self.agent), text)
        report(self.agent, name, "failed", text)

    def time_limit(self) -> anyio.CancelScope:
        """For the model's work, whose time counts until `count_time`."""
        self._began = began = self.clock()
        return anyio.CancelScope(deadline=began + self.meter.seconds_left())

    def count_time(self) -> None:
        self.meter.add_time(self.clock() - self._began)

    def _show_budget(self) -> None:
        if self.turn_loop is not None:
            self.meter.show()

    async def _take_steps(self) -> Ending:
        context, recovery = self.context, Recovery(self.context)
        last: StopReason | None = None
        while True:
            self._begin_step()
            self._show_budget()
            await self._fitting.before_a_step()
            last = last or self.meter.reason_to_finish(context.tokens())
            last = self.decisions.keep("reason to finish", last)
            if not isinstance(reply := await self._ask(last), Reply):
                return Ending(self._last_text, reason=reply)
            failures, successes = await self._act_on(reply, last)
            context.step_done()
            if (ending := self._ending) is not None:
                is_forced = (
                    last
                    and ending.reason == "answered"
                    and (self.meter.steps > 1 or last != "steps")
                )
                return ending._replace(reason=last) if last and is_forced else ending
            if last:
                return Ending(self._last_text, reason=last)
            if (repeated := recovery.observe(failures, successes)) is not None:
                last, self._allowed = None if recovery.go_back(repeated) else "stuck", None
                report(self.agent, "recovery", last or "returned", repeated.tool)

    def _begin_step(self) -> None:
        """A step that an earlier run began keeps its settings. A new step gets today's."""
        self.decisions = Decisions("agent step", self.course())
        self._is_step_recorded = self.decisions.has("settings")
        settings = self.decisions.keep("settings", self._own_settings, _Settings)
        if settings is not self._settings and settings != self._settings:
            if settings.window != self._settings.window:  # An overflow may have lowered it.
                self.context.window = settings.window
            self.meter.set_budget(settings.budget)
            self._settings, self.policy = settings, settings.policy
            self.context.preamble = settings.preamble

    async def _ask(self, last: StopReason | None) -> Reply | StopReason:
        context, meter = self.context, self.meter
        if last:
            self._ask_for_the_answer(last)
        while True:
            if not last:
                self._say_what_is_allowed()
            if last and not context.mask_to(meter.tokens_left() - _LEAST_ANSWER):
                return "tokens"
            try:
                with self.time_limit():
                    reply = await self._stream(self._request(last))
                    meter.add(reply.usage, 1)
                    if reply.usage.requests == 1:  # Or it includes attempts that failed.
                        context.calibrate(reply.usage.input_tokens)
                    self._fitting.it_fitted()
                    return reply
                return "time"
            except ContextOverflow as error:
                overflow = error
            finally:
                self.count_time()
            if not await self._fitting.after_an_overflow():
                raise overflow

    def _ask_for_the_answer(self, last: StopReason) -> None:
        typed = self.toolbox.answer is not None
        if self._has_tools():
            self._allowed = [FINAL_ANSWER] if typed else []
            how = f"by calling {FINAL_ANSWER}" if typed else "and call no tool"
            self.context.add(note(f"{_WHY[last]} Give your final answer now, {how}."))

    def _has_tools(self) -> bool:
        return self.decisions.keep("use of tools", bool(self.toolbox.actions))

    def _say_what_is_allowed(self) -> None:
        """In a message at the end: taking a tool off the list would change the request's start."""
        allowed = self.decisions.keep("allowed tools", self._allowed_today())
        was_dropped = allowed is not None and self._said_what_is_allowed not in self.context.ids
        if allowed != self._allowed or was_dropped:
            listed = "all" if allowed is None else ", ".join(allowed) or "none"
            text = f"Tools available for this task now: {listed}."
            self._allowed, self._said_what_is_allowed = allowed, self.context.add(note(text))

    def _allowed_today(self) -> list[str] | None:
        return self.toolbox.among(self.agent.allowed_tools())

    def _request(self, last: StopReason | None) -> Request:
        choice: Literal["auto", "none", "required"] = "none" if self._allowed == [] else "auto"
        if self.toolbox.answer is not None and (last or self._insists):
            choice = "required"
        left = self.meter.tokens_left() - self.context.tokens()
        keeps_back = not last and self._has_tools()
        left -= self.meter.kept_back(self.context.tokens()) if keeps_back else 0
        most = max(int(left), 1) if left < self._settings.max_tokens else None
        self._is_capped = keeps_back and most is not None
        messages = (*self.agent.examples, *self.context.shown)
        parts = messages, self.agent.instructions, self.toolbox.specs, choice, most
        # In format 1, the requests of an agent that was not spawned are known by their content.
        decisions = self.decisions
        has_course = self.turn_loop or (decisions.is_durable and not decisions.may_be_format_1)
        request = _Step(*parts, self.course()) if has_course else Request(*parts)
        # Its size is known, and counting again would cost more with every step.
        object.__setattr__(request, "tokens", self.context.unscaled_tokens())
        return request

    async def _stream(self, request: Request) -> Reply:
        self._pieces = []
        try:
            return await self.model(request, self._on_delta)
        except anyio.get_cancelled_exc_class():
            if (text := "".join(self._pieces)).strip():
                self._last_text = text
                self.context.add(Message("assistant", text, status="interrupted"))
                self.meter.add(Usage(request.tokens, tokens_in(text), requests=1), 0)
            raise

    async def _on_delta(self, delta: Delta) -> None:
        if delta.restarted:
            self._pieces.clear()
        self._pieces.append(delta.text)
        if self.agent._actorkit_subscribers is not None:
            await self.agent._actorkit_subscribers.show(delta)

    async def _act_on(
        self, reply: Reply, last: StopReason | None
    ) -> tuple[list[Failure], dict[str, str]]:
        context = self.context
        wanted = () if reply.finish == "refused" else reply.calls
        self._course.update(_course_text(reply.text, wanted).encode())
        asked = tidied(wanted, chain(self.agent.examples, context.shown), context.next_id())
        if has_text := bool(reply.text.strip()):
            self._last_text = reply.text
        if reply.finish == "length" and self._is_capped:
            self.meter.stop_working()  # The reserve could not pay for reading this reply again.
            await self._on_delta(Delta("", restarted=True))
            return [], {}
        if has_text or asked:
            context.add(Message("assistant", reply.text, asked, reasoning=reply.reasoning))
        if not asked:
            self.meter.judge_step(False)
            return self._take_as_the_answer(reply, last), {}
        calls = calls_of(self, asked)
        for call in calls if reply.finish == "length" else ():
            call.settle("Not run: your reply was cut off at its limit.", "error")
        self.seconds_for_tools = self.meter.seconds_to_work()
        try:
            await carry_out(self, calls, self._allowed_for_new_calls(last))
        finally:
            for call in calls:
                result, self._whole = close(call), call.whole
                context.add(result)
                self._course.update(result.status.encode())
        self.meter.add_time(max(call.seconds for call in calls))
        return self._judge(calls)

    def _allowed_for_new_calls(self, last: StopReason | None) -> Collection[str] | None:
        """A call that has not begun also obeys a restriction that a deploy has added."""
        today = self._allowed_today() if self._is_step_recorded and not last else None
        if today is None or self._allowed is None:
            return self._allowed if today is None else today
        return [name for name in self._allowed if name in today]

    def _take_as_the_answer(self, reply: Reply, last: StopReason | None) -> list[Failure]:
        answer, mistake = self.toolbox.answer, "Your reply was empty."
        if reply.finish != "complete":
            self._ending = Ending(reply.text, reason=reply.finish)
        elif answer is None and reply.text.strip():
            self._ending = Ending(reply.text)
        elif answer is not None:
            try:
                self._ending = Ending(reply.text, (answer.in_text(reply.text),))
            except ToolError:
                mistake, self._insists = f"Give your answer by calling {FINAL_ANSWER}.", True
        if self._ending is not None or last:
            return []
        self.context.add(note(mistake))
        return [Failure("your reply", mistake)]

    def _judge(self, calls: list[Call]) -> tuple[list[Failure], dict[str, str]]:
        failures, successes, known = [], {}, len(self._seen)
        for call in calls:
            name, arguments, result = call.asked.name, call.asked.arguments, close(call)
            if result.status == "ok":
                successes[f"{name}({arguments})"] = name
                self._seen.add((name, arguments, hash(result.text)))
            else:
                failures.append(Failure(name, result.text))
        self.meter.judge_step(len(self._seen) > known, len(self.context.notes.plan))
        return failures, successes

    def _on_message(self, message: Message) -> None:
        self._record(self._whole or message)
        self._whole = None
        if self.agent._actorkit_subscribers is not None and message.role != "user":
            self.agent._actorkit_subscribers.tell(message)

    def _result_of(self, ending: Ending, prompt: str) -> Result[Any]:
        title, meter = title_of(self.agent), self.meter
        report(self.agent, "run", ending.reason)
        output = ending.text if self.toolbox.answer is None else None
        if ending.output is not None:
            [output] = ending.output
        elif output is None and ending.handoff is None:
            text = f"{title} gave no valid answer before it stopped ({ending.reason})"
            raise NoAnswer(text, ending.reason)
        spent = meter.usage, meter.steps, meter.seconds
        return Result(
            output, ending.text, ending.reason, *spent, title, ending.handoff, *about(prompt)
        )


def _course_text(text: str, calls: tuple[ToolCall, ...]) -> str:
    """It is part of a stored digest, so it is written out and does not depend on a `repr`."""
    parts = [
        f"ToolCall(name={it.name!a}, arguments={it.arguments!a}, id={it.id!a})" for it in calls
    ]
    return f"({text!a}, ({', '.join(parts)}{',' * (len(parts) == 1)}))"
