"""One AG-UI run: it passes a request to the agent, and follows the agent until it ends or waits.

An agent's run lasts from its prompt to its result. An AG-UI run is one request, and also ends when
a call needs approval. So several AG-UI runs may show parts of the same run of the agent.
"""

from __future__ import annotations

import logging
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from hashlib import blake2b
from typing import Any, Literal

import anyio
import attrs
import msgspec
from ag_ui import core as protocol
from pydantic_core import to_jsonable_python
from starlette.exceptions import HTTPException

from actorkit import ActorStopped, Interrupted, MailboxFull, Ref, StoreError
from actorkit.agents import Agent, Approval, Result, Team, Transcript, UnsupportedAttachment, decide

from .events import ClientView
from .requests import Prompt, RunRequest
from .sse import Emit

logger = logging.getLogger("actorkit.ag_ui")

AgentRef = Ref[Agent[object, Any] | Team[Any]]

Failure = Literal["run_failed", "unsupported_attachment", "unavailable"]
Outcome = Result[object] | Failure | Literal["cancelled", "idle"]

# The text of an exception may contain keys, paths or other users' data, so it is never sent.
_ERROR_TEXTS: dict[str, str] = {
    "run_failed": "The agent could not answer.",
    "unsupported_attachment": "The model cannot read this kind of attachment.",
    "unavailable": "The agent is not available. Send the request again later.",
}
_SECONDS_FOR_A_QUEUED_PROMPT = 1

_MAX_QUEUED_PROMPTS = 32


class StreamedRun:
    def __init__(
        self,
        ref: AgentRef,
        request: RunRequest,
        updates: AsyncIterator[object],
        view: ClientView,
        *,
        can_approve: bool,
    ) -> None:
        self._ref, self._request, self._updates, self._view = ref, request, updates, view
        self._can_approve = can_approve
        self._first: Transcript
        self._decided: set[str] = set()
        self._ask_for_result: Callable[[], Awaitable[Result[object]]] | None = None
        self._outcome: Outcome | None = None
        """How the run of this request's prompt ended, once that is known."""
        self._waiting = anyio.CancelScope()

    # Before the response begins.

    async def start(self, session: str | None, deps: object) -> None:
        """Pass the request's decisions and its prompt to the agent."""
        first = await anext(self._updates)
        assert isinstance(first, Transcript)
        self._first = first
        await self._decide(first.approvals)
        if (prompt := self._request.prompt) is not None:
            # A client that disconnects has no open stream, so that limit does not hold it back.
            if len(first.queued) >= _MAX_QUEUED_PROMPTS and prompt.text not in first.queued:
                raise MailboxFull("the conversation has too many waiting prompts")
            await self._send(prompt, session, deps)
            if first.running:  # The prompt may have joined the queue, which causes no update.
                self._first = attrs.evolve(first, queued=(await self._transcript(0)).queued)

    async def _decide(self, waiting: list[Approval]) -> None:
        # `decide` accepts the approvals of every session, so only those in the caller's own
        # transcript are passed on. Other ids are ignored, because a request may be sent again.
        decisions = self._request.decisions
        ids = [each.id for each in waiting if each.id in decisions]
        # Edits may be refused, so they go first, before any other call has been let through.
        for id in sorted(ids, key=lambda id: decisions[id].arguments is None):
            answer = decisions[id]
            try:
                await decide(self._ref, id, answer.approved, answer.reason or "", answer.arguments)
            except ValueError as error:
                text = f"The editedArgs for the interrupt {id} are refused: {error!s:.1000}"
                raise HTTPException(422, text) from None
            self._decided.add(id)

    async def _send(self, prompt: Prompt, session: str | None, deps: object) -> None:
        # The reference client makes a new run id for each attempt, so the message identifies the
        # run. The session is included because all sessions of an actor share one set of ids.
        identity = ascii((session, prompt.id, prompt.text)).encode()
        ref: Ref[Any] = self._ref.options(message_id=f"ag-ui-{blake2b(identity).hexdigest()[:32]}")
        # A subclass's own `run` may lack these parameters, so they are passed only if needed.
        options: dict[str, Any] = {} if deps is None else {"deps": deps}
        if prompt.attachments:
            options["attachments"] = prompt.attachments
        # Unlike `ask`, `tell` lets the run continue when the client disconnects.
        method: Any = Agent.run
        try:
            await ref.tell(method, prompt.text, **options)
        except TypeError:  # A ref does not say whether it leads to an agent or to a team.
            method = Team.run
            await ref.tell(method, prompt.text, **options)
        self._ask_for_result = partial(ref.ask, method, prompt.text, **options)

    # The response.

    async def stream(self, emit: Emit) -> None:
        request, view = self._request, self._view
        started = protocol.RunStartedEvent(
            thread_id=request.thread_id,
            run_id=request.run_id,
            protocol_version=protocol.PROTOCOL_VERSION,
        )
        await emit([started])
        async with anyio.create_task_group() as tasks:
            if self._ask_for_result is not None:
                tasks.start_soon(self._wait_for_outcome, self._ask_for_result)
            try:
                last_event = await self._follow(emit)
            except Exception as error:
                if not isinstance(error, ActorStopped):
                    logger.error("an AG-UI stream failed", exc_info=error)
                last_event = _error_event("unavailable")
            tasks.cancel_scope.cancel()
        await emit([*view.close(), last_event])

    async def _wait_for_outcome(self, ask: Callable[[], Awaitable[Result[object]]]) -> None:
        """Updates do not say which prompt they belong to, but an `ask` with the same id does."""
        try:
            self._outcome = await ask()
        except Interrupted:
            self._outcome = "cancelled"
        except UnsupportedAttachment:
            self._outcome = "unsupported_attachment"
        except (ActorStopped, StoreError):
            self._outcome = "unavailable"
        except Exception:  # The prompt was sent with `tell`, so the error is in a dead letter.
            self._outcome = "run_failed"
        self._waiting.cancel()

    async def _follow(self, emit: Emit) -> protocol.BaseEvent:
        """Stream the updates, and return the event that ends the run."""
        view, has_prompt = self._view, self._request.prompt is not None
        view.load(self._first)
        # A snapshot from before a new prompt would make the prompt disappear for a moment.
        if self._first.running or not has_prompt:
            await emit(view.snapshot())
        follow = self._follow_own_prompt if has_prompt else self._follow_conversation
        outcome, transcript = await follow(emit)
        await emit(view.apply(transcript))
        finished = partial(
            protocol.RunFinishedEvent,
            thread_id=self._request.thread_id,
            run_id=self._request.run_id,
        )
        if interrupts := [*map(view.interrupt_for, self._to_decide(transcript))]:
            return finished(outcome=protocol.RunFinishedInterruptOutcome(interrupts=interrupts))
        if isinstance(outcome, Result):
            if outcome.stop_reason == "refused" and not transcript.running:
                await emit(view.say_once(outcome.text))
            return finished(
                outcome=protocol.RunFinishedSuccessOutcome(),
                result=_output_of(outcome),
                metadata={"stopReason": outcome.stop_reason},
            )
        if outcome == "cancelled":
            return finished(outcome=protocol.RunFinishedCancelledOutcome())
        if outcome == "idle":
            return finished(outcome=protocol.RunFinishedSuccessOutcome())
        return _error_event(outcome)

    async def _follow_own_prompt(self, emit: Emit) -> tuple[Outcome, Transcript]:
        update: object = self._first
        while self._outcome is None:
            if (transcript := await self._if_waiting_for_approval(update)) is not None:
                return "idle", transcript
            if self._outcome is None:  # It may have come during the check above.
                update = await self._show_next(emit)
        # The outcome may overtake the run's last updates, which the client should get as events.
        while True:
            transcript = await self._transcript()
            if not transcript.messages or self._view.has(newest := transcript.messages[-1]):
                return self._outcome, transcript
            while not isinstance(await self._show_next(emit), Transcript):
                if self._view.has(newest):
                    return self._outcome, transcript

    async def _follow_conversation(self, emit: Emit) -> tuple[Outcome, Transcript]:
        """Follow until no run is in progress, for a request that has no prompt of its own."""
        update: object = self._first
        result: Result[object] | None = None
        while True:
            if (transcript := await self._if_waiting_for_approval(update)) is not None:
                return "idle", transcript
            if isinstance(update, Result):
                result = update
            elif not isinstance(update, Transcript) or update.running:
                update = await self._show_next(emit)
                continue
            transcript = update if isinstance(update, Transcript) else await self._transcript()
            is_behind = bool(transcript.messages) and not self._view.has(transcript.messages[-1])
            if transcript.running or is_behind:  # The next prompt has already begun.
                update, result = await self._show_next(emit), None
                continue
            if transcript.queued:
                # The wait is limited, because text from `steer` is queued too and starts no run.
                update = await self._show_next(emit, seconds=_SECONDS_FOR_A_QUEUED_PROMPT)
                if update is not None:
                    result = None
                    continue
            return self._outcome_in(transcript, result), transcript

    def _outcome_in(self, transcript: Transcript, result: Result[object] | None) -> Outcome:
        if transcript.error is not None:
            return "run_failed"
        if result is not None:
            return result
        last = transcript.messages[-1:]
        is_cut_off = any(each.status == "interrupted" or each.role == "user" for each in last)
        return "cancelled" if is_cut_off else "idle"

    async def _show_next(self, emit: Emit, *, seconds: float = math.inf) -> object:
        """Send and return the next update. Return None if the time or the outcome comes first."""
        update = None
        with anyio.move_on_after(seconds) as self._waiting:
            update = await anext(self._updates)
        await emit(self._view.apply(update))
        return update

    async def _if_waiting_for_approval(self, update: object) -> Transcript | None:
        """Return a new transcript if the update announces a call that the caller must decide."""
        is_new = isinstance(update, Approval) and self._can_approve
        if not (is_new or (isinstance(update, Transcript) and self._to_decide(update))):
            return None
        # The transcript also has the calls that began to wait meanwhile, and lacks decided ones.
        transcript = await self._transcript()
        return transcript if self._to_decide(transcript) else None

    def _to_decide(self, transcript: Transcript) -> list[Approval]:
        # A call stays in the transcript for a moment after it has been decided.
        waiting = transcript.approvals if self._can_approve else []
        return [each for each in waiting if each.id not in self._decided]

    async def _transcript(self, limit: int | None = None) -> Transcript:
        limit = self._view.transcript_limit if limit is None else limit
        ref: Ref[Any] = self._ref  # Agents and teams share this query.
        return await ref.ask(Agent.transcript, limit=limit)


def _error_event(code: Failure) -> protocol.RunErrorEvent:
    return protocol.RunErrorEvent(message=_ERROR_TEXTS[code], code=code)


def _output_of(result: Result[object]) -> object:
    try:
        # msgspec converts the kinds of record that pydantic does not know, such as those of attrs.
        return to_jsonable_python(result.output, fallback=msgspec.to_builtins, inf_nan_mode="null")
    except (TypeError, ValueError):
        return result.text
