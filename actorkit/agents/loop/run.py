"""One run of an agent, from its prompt to its result, through the middleware."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from anyio.lowlevel import cancel_shielded_checkpoint

from ...base import ReplayDiverged, run_in_slices
from ...core import noted
from ...journal import current_journal, traits_of_tools, use_position
from ..attachments import Attachment
from ..base_agent import BaseAgent
from ..budget import Budget
from ..context import Context, Leftovers
from ..current import current_session, display_name, emit_event, feedback_fields
from ..decisions import Decisions
from ..errors import ModelError, NoAnswer, Refusal
from ..live.feed import is_prompt
from ..messages import Delta, Message
from ..middleware import Middleware, chained, checked, hooks_of
from ..models.model import Model
from ..participant import check_task
from ..result import Ending, Result
from ..run_state import AgentRun
from ..tooling.answers import FINAL_ANSWER
from ..tooling.toolbox import Toolbox
from .compaction import Compaction
from .memory_hooks import MemoryHooks
from .pricing import highest_token_prices
from .recovery import Recovery
from .steps import Steps, take_steering


class AgentRunner:
    """Each prompt that the agent's own middleware passes on is one *pass*. Most runs have one.

    A pass goes through the built-in middleware: memory, recovery and the management of the context.
    """

    def __init__(
        self,
        agent: BaseAgent,
        model: Model,
        toolbox: Toolbox,
        budget: Budget,
        context: Context,
        record: Callable[[Message], None] | None = None,
    ) -> None:
        self._run = run = AgentRun(agent, model, budget, context, record)
        self._agent, self._toolbox, self._budget = agent, toolbox, budget
        self.context, self.meter = run.context, run.meter
        if budget.cost is not None:
            run.meter.token_prices = highest_token_prices(model, agent.summariser)
        self._built_in: Sequence[Middleware] = (
            MemoryHooks(run, toolbox.memory),
            Recovery(run, is_format_1=toolbox.is_format_1),
            Compaction(run),
        )
        self._steps: Steps | None = None
        self._prompt, self._passes = "", 0
        self._first_pass: Decisions
        self._dropped_prompt: str | None = None
        self._later_passes: dict[int, Decisions] = {}
        self._has_begun_before = False
        self._has_prompt = False
        """Whether the conversation has a prompt of this run. A failed pass may remove its own."""

    def is_catching_up(self) -> bool:
        return self._has_begun_before and (self._steps is None or self._steps.is_catching_up())

    async def execute(self, prompt: str, attachments: Sequence[Attachment] = ()) -> Result[Any]:
        run, agent = self._run, self._agent
        if attachments:
            run.model._actorkit_first_to_accept(attachments)
        run.attachments = attachments
        if run.turn_loop is not None or (journal := current_journal()) is None:
            return await self._run_and_save(prompt)
        # Several agents that were not spawned may run in one turn, so each gets its own branch.
        instructions = agent.instructions if isinstance(agent.instructions, str) else ""
        hints = {"model": run.model.name, "instructions": instructions}
        traits = traits_of_tools(self._toolbox.bound_objects(), hints)
        try:
            step = await journal.match_call(
                "agent without an actor", prompt, *attachments, traits=traits
            )
        except ReplayDiverged as error:
            raise ReplayDiverged(
                f"{journal.path}: this turn runs again, and cannot tell whether a recorded"
                f" run with this prompt belongs to this {display_name(agent)}. If its tools"
                " are still the same, give each a record_name. If several agents run at once, put"
                " each in a named_branch"
            ) from error
        journal.record_note(step)
        with use_position(journal.branch_position(step.id)):
            return await self._run_and_save(prompt)

    async def _run_and_save(self, prompt: str) -> Result[object]:
        run, feed, result = self._run, self._run.feed, None
        self._prompt, self._first_pass = prompt, Decisions("agent run", prompt)
        self._has_begun_before = _has_begun(self._first_pass)
        run.decisions = self._first_pass
        if feed is not None:
            feed.begin_run(self)
        try:
            result = await self._through_middleware(prompt)
            return result
        except Exception as error:
            if feed is not None and not isinstance(error, ModelError):
                # The conversation will be rolled back, but the history will not.
                files = self._agent.scratchpad.files
                blobs = [blob for key, blob in self.context.blobs.items() if key not in files]
                await feed.archive.keep(Leftovers(blobs=blobs))
            raise
        finally:
            leftovers = await run_in_slices(self.context.save(), cancel_shielded_checkpoint)
            if feed is not None:
                await feed.archive.keep(leftovers)
                feed.end_run(result)
                run.meter.annotate_trace()

    async def _through_middleware(self, prompt: str) -> Result[object]:
        hooks = hooks_of(self._run.middleware, "wrap_run")
        try:
            result = await chained(hooks, self._agent, self._take_pass)(prompt)
        except ModelError:
            if not self._has_begun_next_pass():
                self._keep_failed_prompt()
                raise
        except Refusal as refusal:
            if not self._has_begun_next_pass():
                if self._has_prompt:
                    self._withdraw_answer()
                    await self._say(str(refusal))
                return self._result_of(self._refused(refusal), prompt)
        # If the middleware has changed its mind since the run was cut off, the run must go on.
        # Otherwise the agent would forget the calls that it has made.
        while self._has_begun_next_pass():
            try:
                result = await self._take_pass(prompt)
            except ModelError:
                if not self._has_begun_next_pass():
                    raise
        return checked(result, Result, "wrap_run")

    def _keep_failed_prompt(self) -> None:
        """A waiting prompt will clear the error, so the transcript must show the failure."""
        run = self._run
        if run.turn_loop is None or self._has_prompt or self._dropped_prompt is None:
            return
        queued, session = run.turn_loop.inbox.mailbox.queued(), current_session()
        if noted(
            "a prompt is waiting", any(is_prompt(it) and it.session == session for it in queued)
        ):
            self.context.register(Message("user", self._dropped_prompt, status="error"))

    def _has_begun_next_pass(self) -> bool:
        return self._has_begun_before and (not self._passes or self._next_decisions().has("time"))

    def _next_decisions(self) -> Decisions:
        if (number := self._passes + 1) not in self._later_passes:
            self._later_passes[number] = Decisions("agent run again", number)
        return self._later_passes[number]

    async def _begin_pass(self, prompt: str) -> str:
        """Return the prompt for this pass. If the turn runs again, that is the recorded prompt."""
        check_task(prompt, self._budget)
        if not self._passes:
            decisions, has_begun = self._first_pass, self._has_begun_before
            prompt = self._first_prompt(prompt)
        else:
            decisions = self._next_decisions()
            has_begun = decisions.has("time")
            prompt = decisions.decide("prompt", prompt)
        self._passes += 1
        if self._steps is None:
            hooks = hooks_of(self._built_in, "_wrap_step")
            instructions = await _instructions_of(self._agent)
            self._steps = Steps(self._run, self._toolbox, self._budget, instructions, hooks)
        self._run.decisions = decisions
        self._run.read_clock("time")
        await take_steering(self._run, has_begun)
        return prompt

    def _first_prompt(self, prompt: str) -> str:
        """The first pass records its prompt only if the middleware has changed the user's."""
        if self._has_begun_before:
            is_changed = self._first_pass.has("prompt")
        else:
            is_changed = prompt != self._prompt
        return self._first_pass.decide("prompt", prompt) if is_changed else self._prompt

    async def _take_pass(self, prompt: str) -> Result[object]:
        run, context = self._run, self.context
        prompt = await self._begin_pass(prompt)
        assert self._steps is not None
        context.set_mark()
        view_before, steps_before = context.view(), run.meter.steps
        first_id, had_prompt = context.next_id(), self._has_prompt

        def drop_prompt() -> None:
            self._has_prompt, self._dropped_prompt = had_prompt, prompt
            context.restore(view_before)
            context.cut_transcript(first_id)

        answer = chained(hooks_of(self._built_in, "wrap_run"), self._agent, self._answer)
        try:
            return await answer(prompt)
        except ModelError:
            if run.meter.steps == steps_before:
                drop_prompt()  # Otherwise a second try would add the prompt twice.
                if self._run.middleware:  # It may catch the error, so that the turn succeeds.
                    self._invalidate_transcripts()
            raise
        except Refusal as refusal:
            has_worked = self._steps.caller.has_asked or run.meter.steps > steps_before + 1
            if not has_worked:
                drop_prompt()
                self._invalidate_transcripts()
            if run.unsent_steering:  # It may be what was refused, and would be refused again.
                self._withdraw_from(run.unsent_steering[0])
            if has_worked:
                await self._say(str(refusal))
            return self._result_of(self._refused(refusal), prompt)

    async def _answer(self, prompt: str) -> Result[object]:
        run, context = self._run, self.context
        assert self._steps is not None
        attachments, self._has_prompt = () if self._has_prompt else run.attachments, True
        if run.feed is not None:
            run.feed.has_taken_prompt = True
        context.prompt_id = context.add(Message("user", prompt, attachments=attachments))
        run.add_progress(ascii(prompt))
        for attachment in attachments:
            run.add_progress(ascii(attachment.url or attachment._data.digest))
        return self._result_of(await self._steps.take_all(), prompt)

    def _refused(self, refusal: Refusal) -> Ending:
        text = str(refusal)
        return Ending(text, (text if self._toolbox.answer is None else None,), "refused")

    async def _say(self, text: str) -> None:
        if text.strip():
            await self._run.send_delta(Delta(text, restarted=True))
            self.context.add(Message("assistant", text))

    def _withdraw_answer(self) -> None:
        """Remove the last reply, unless it has made calls that may have had effects."""
        context = self.context
        index = max(index for index, it in enumerate(context.shown) if it.role != "tool")
        last = context.shown[index]
        if last.role == "assistant" and all(call.name == FINAL_ANSWER for call in last.calls):
            self._withdraw_from(context.ids[index])

    def _withdraw_from(self, id: int) -> None:
        context = self.context
        if id in context.ids:
            context.show(context.ids[: context.ids.index(id)])
            context.marks = tuple(mark for mark in context.marks if id not in mark.ids)
            context.cut_transcript(id)
            self._invalidate_transcripts()

    def _invalidate_transcripts(self) -> None:
        if self._run.feed is not None:
            self._run.feed.invalidate()

    def _result_of(self, ending: Ending, prompt: str) -> Result[object]:
        title, meter = display_name(self._agent), self.meter
        emit_event(self._agent, "run", ending.reason)
        output: object = ending.text if self._toolbox.answer is None else None
        if ending.output is not None:
            [output] = ending.output
        elif output is None and ending.handoff is None:
            text = f"{title} gave no valid answer before it stopped ({ending.reason})"
            raise NoAnswer(text, ending.reason)
        return Result(
            output,
            ending.text,
            ending.reason,
            meter.usage,
            meter.steps,
            meter.seconds,
            title,
            ending.handoff,
            *feedback_fields(prompt),
        )


def _has_begun(decisions: Decisions) -> bool:
    """Whether an earlier run of the turn has let the prompt into the conversation."""
    journal = current_journal()
    is_format_1 = journal is not None and journal.has_format_1_steps and journal.is_catching_up()
    return decisions.has("time") or is_format_1


async def _instructions_of(agent: BaseAgent) -> str:
    if isinstance(agent.instructions, str):
        return agent.instructions
    value = agent.instructions()
    text = await value if inspect.isawaitable(value) else value
    if not isinstance(text, str):
        raise TypeError(f"{type(agent).__name__}.instructions must return text, not {text!r:.100}")
    return text
