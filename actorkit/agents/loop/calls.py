"""Executes the tool calls of one reply. Whatever happens, each call gets exactly one result."""

from __future__ import annotations

import math
import re
from collections.abc import Awaitable, Collection, Iterable
from contextlib import suppress
from functools import partial
from typing import Literal

import anyio
import attrs

from supervisors.utils import unwrap_single_error

from ...base import DataError, NotRecorded, ReplayDiverged, stored_as
from ...core import summary
from ...flow import gather
from ...journal import current_journal
from ...waitgraph import current_wait_node
from ..approvals import has_recorded_request, wait_for_decision
from ..attachments import Attachment
from ..budget import BudgetShare
from ..current import emit_event
from ..decisions import Decisions
from ..errors import ToolError
from ..live.updates import ToolStarted
from ..messages import (
    UNREADABLE,
    USABLE_CALL_ID,
    Message,
    ToolCall,
    start_of,
    text_tokens,
    without_attachments,
    without_surrogates,
)
from ..middleware import chained, checked, checked_tool_result
from ..run_state import AgentRun, PendingCall
from ..tooling.actions import TOOL_NAME, Action, Arguments
from ..tooling.answers import FINAL_ANSWER
from ..tooling.rendering import rendered
from ..tooling.repair import repaired_json
from ..tooling.results import ToolResult, tool_result_of
from ..tooling.toolbox import Toolbox

_MAX_CALLS = 64
# The share of the window that the results of one reply may fill.
_RESULTS_SHARE = 0.3
_MIN_RESULT_TOKENS = 50
_CUT_OFF_AND_CHANGED = "Cut off, and the tool has changed since. It may have taken effect."


def normalise_calls(
    calls: tuple[ToolCall, ...], earlier: Iterable[Message], serial: int, *, repair: bool
) -> tuple[ToolCall, ...]:
    """Give each call a unique id, and make the call acceptable to every provider."""
    if not calls:
        return ()
    taken, normalised = {message.call_id for message in earlier}, []
    for number, call in enumerate(calls):
        is_usable = call.id not in taken and USABLE_CALL_ID.fullmatch(call.id)
        taken.add(id := call.id if is_usable else _unused_id(serial, number, taken))
        name = (
            call.name
            if TOOL_NAME.fullmatch(call.name)
            else re.sub(r"\W", "_", ascii(call.name))[:64]
        )
        arguments = repaired_json(call.arguments) if repair else call.arguments
        arguments = without_surrogates(arguments)
        is_unchanged = (name, arguments, id) == (call.name, call.arguments, call.id)
        normalised.append(call if is_unchanged else ToolCall(name, arguments, id))
    return tuple(normalised)


def _unused_id(serial: int, number: int, taken: set[str]) -> str:
    while (id := f"call_{serial}_{number}") in taken:
        number += 1
    return id


class CallExecutor(PendingCall):
    """Takes one tool call from the model's request to its result.

    Middleware may pass the call on several times. `decisions` then belongs to the latest attempt.
    """

    def __init__(
        self, run: AgentRun, toolbox: Toolbox, tool_call: ToolCall, token_limit: float, number: int
    ) -> None:
        super().__init__(run, tool_call, token_limit, number)
        self._toolbox, self._number, self._first = toolbox, number, self.decisions
        self.result: Message | None = None
        self.full_result: Message | None = None
        """The complete result, if `result` holds only its start."""
        self._attachments: tuple[Attachment, ...] = ()
        self._began = self._first.has("beginning")
        self._is_recorded = self._first.has("outcome")
        self._is_paged = self._first.has("paging")
        self._hooks = run.tool_hooks
        self._attempts = 0
        self.writes = self.has_siblings = self._is_denied = False
        self._approver_remark = ""
        self._parsed: ToolCall
        """The call that `action` and `arguments` stand for. A relay has been resolved."""
        self.action: Action
        self.arguments: Arguments

    def prepare(self, allowed: Collection[str] | None) -> bool:
        """Find the action and parse its arguments. Return False if the call is refused."""
        try:
            self._parse(self.tool_call, None if self._began else allowed)
        except ToolError as error:
            self._record_outcome(_CUT_OFF_AND_CHANGED if self._began else str(error), "error")
        else:
            if self._is_recorded and not (
                _was_passed_on(self._first) or self._first.has("middleware")
            ):
                # An earlier run refused this call. The refusal stands, although a deploy has
                # since made the call valid.
                self._record_outcome("", "error")
        return self.result is None

    def _parse(self, call: ToolCall, allowed: Collection[str] | None = None) -> None:
        name, text, actions = call.name, call.arguments, self._toolbox.actions
        if name in actions and actions[name].kind == "relay":
            given = actions[name].parse(text)
            name, text = str(given.get("name"))[:100], rendered(given.get("arguments", {}))
        if name not in actions:
            listed = ", ".join(each.name for each in self._toolbox.specs)
            raise ToolError(f"There is no tool {name}. There are: {listed}")
        if allowed is not None and name not in allowed:
            raise ToolError(f"{name} is not available now.")
        self.action, self.writes = actions[name], actions[name].writes
        if self.action.kind == "pager":
            self._is_paged = self._first.decide("paging", True)
        self.arguments = self.action.parse(text)
        is_as_given = call is self.tool_call and text is call.arguments
        self._parsed = call if is_as_given else ToolCall(name, text, self.tool_call.id)

    async def execute(self) -> None:
        if self._is_recorded:
            await self._first.replay(self._perform)
            self._record_outcome("", "ok")
        else:
            await self._execute_and_record()
        if self.full_result is not None and self.full_result.status == "ok":
            decisions = Decisions("large result", self.run.progress_digest(), self._number)
            save = partial(self._save_to_workspace, self.full_result.text)
            if (location := await decisions.decide_by("place", save)) is not None:
                self._show_start(self.full_result, location, self.token_limit // 5)

    async def _execute_and_record(self) -> None:
        # The outcome is written with the tool's own record, so a kill cannot separate the two.
        # Middleware may take long after the tool has returned, so then that record cannot wait.
        was_cut_off = self._began
        try:
            with self._first.branch(flush_later=not self._hooks):
                text = await self._perform()
        except Exception as failure:
            if (journal := current_journal()) is not None:
                if journal.control.is_held_back():
                    raise  # The store has failed, and the turn will run again.
                await journal.control.cancel_if_caused_by_stop(failure)
            current_wait_node().loop.scrub(failure)
            error = unwrap_single_error(failure)
            if isinstance(error, ReplayDiverged) and was_cut_off:
                self.run.warn("tool", str(error))  # The advice is for the developer, not the model.
                error = ToolError(_CUT_OFF_AND_CHANGED)
            text = (
                str(error) if isinstance(error, ToolError) else f"{type(error).__name__}: {error}"
            )
            self._record_outcome(self._approver_remark + text, "error")
        else:
            self._record_outcome(self._approver_remark + text, "ok")
        await self._first.flush()

    def _perform(self) -> Awaitable[str]:
        if not self._hooks or self.action.spec.name == FINAL_ANSWER:
            return self._attempt(self._parsed)
        return self._perform_through_middleware()

    async def _perform_through_middleware(self) -> str:
        self._first.decide("middleware", True)
        call = self._parsed = self._as_the_tool_gets_it()
        lock = anyio.Lock(fast_acquire=True)
        errors_of_attempts: list[Exception] = []

        async def attempt(call: ToolCall) -> str:
            # Attempts share `arguments`, so one could otherwise run with the approval of another.
            async with lock:
                try:
                    return await self._attempt(call)
                except Exception as error:
                    errors_of_attempts.append(error)
                    raise

        try:
            value = await chained(self._hooks, self.run.agent, attempt)(call)
            if self._attempts or not self._began:
                return self._text_of(tool_result_of(checked_tool_result(value)))
        except Exception as error:
            if not (
                isinstance(error, ToolError) or error in errors_of_attempts or self._is_recorded
            ):
                current_wait_node().loop.scrub(error)
                self.run.warn("middleware", f"wrap_tool failed for {call.name}: {summary(error)}")
            if self._attempts or not self._began:
                raise
        # The middleware has changed its mind since the call began, but it may have had effects.
        return await self._attempt(call)

    def _as_the_tool_gets_it(self) -> ToolCall:
        """Return the call with its arguments converted and repaired, so that a check sees those."""
        with suppress(ToolError):
            if self.action.parse(text := rendered(self.arguments)) == self.arguments:
                return attrs.evolve(self._parsed, arguments=text)
        return self._parsed

    async def _attempt(self, call: ToolCall) -> str:
        checked(call, ToolCall, "wrap_tool")
        self._attempts += 1
        if self._attempts > 1:
            digest = self.run.progress_digest()
            self.decisions = Decisions("agent call again", digest, self._number, self._attempts)
        decisions = self.decisions
        if self._is_recorded and not _was_passed_on(decisions):
            raise NotRecorded
        is_changed = (call is not self._parsed and call != self._parsed) or self._attempts > 1
        if decisions.has("call") or (is_changed and not _was_passed_on(decisions)):
            self._parse(decisions.decide("call", call, ToolCall))
        if decisions.may_be_format_1 and (text := await self._result_in_format_1()) is not None:
            return text
        if decisions.has("approval") or not decisions.has("beginning"):
            rule = self.action.approval_rule
            values = None if rule is None else await rule(self.arguments)
            if decisions.has("approval") or values is not None:
                # Once approval has been requested, the call waits for it, even if no rule requires
                # it any more. If a deploy has changed the values, such as a default, approval is
                # requested again.
                earlier = decisions.decide("approval", shown := rendered(values))
                await self._wait_for_approval(earlier if values is None else shown)
        self._began = decisions.decide("beginning", True)
        feed = self.run.feed
        if feed is not None and feed.has_readers and self.action.spec.name != FINAL_ANSWER:
            feed.publish(ToolStarted(self._parsed.id, self._parsed.name, self._parsed.arguments))
        self.is_waiting = not self._is_recorded and self.action.kind != "worker"
        return await self._perform_with_deadline()

    async def _result_in_format_1(self) -> str | None:
        # Format 1 does not record whether a call had begun, so look for the tool's own record.
        if self._began or self.action.kind != "tool" or self.action.approval_rule is None:
            return None
        if self.decisions.has("approval") or has_recorded_request():
            return None
        with suppress(NotRecorded), self.decisions.branch(replay_only=True):
            text = await self._run_action()
            self._began = self.decisions.decide("beginning", True)
            return text
        return None

    def _record_outcome(self, text: str, status: Literal["ok", "error"]) -> None:
        # An outcome that is already recorded wins over the outcome that the current code gives.
        try:
            text, status = self._first.decide("outcome", (without_surrogates(text), status))
        except DataError as error:
            text, status = self._first.decide("outcome", (f"DataError: {error}", "error"))
        self._first.close_branch()
        self.set_result(text, status)

    def set_result(self, text: str, status: Literal["ok", "error", "interrupted"] = "ok") -> None:
        if status == "error" and not self._began:
            # The call has no span. The reason is left out, because it may quote an argument.
            outcome = "denied" if self._is_denied else "refused"
            emit_event(
                self.run.agent, "call", outcome, f"{self.tool_call.name} #{self._number + 1}"
            )
        text = without_surrogates(text) if text.strip() else "(nothing)"
        self.result = Message("tool", text, call_id=self.tool_call.id, status=status)
        if self._attachments and status == "ok":
            message = attrs.evolve(self.result, attachments=self._attachments)
            refused = (it for it in self._attachments if not self.run.model._actorkit_accepts(it))
            self.result = without_attachments(message, UNREADABLE, refused)
        is_paged = status == "ok" and self._is_paged
        if len(text) > self.token_limit and text_tokens(text) > self.token_limit and not is_paged:
            self.full_result = self.result
            self._show_start(self.full_result, "the rest was dropped", self.token_limit)

    def finish(self) -> Message:
        if self.result is None:
            effect = "It may have taken effect." if self._began else "Not run."
            if self.is_awaiting_approval and not self._toolbox.is_format_1:
                effect += " Its request for approval was cancelled."
            self.set_result(f"Interrupted. {effect}", "interrupted")
        assert self.result is not None
        return self.result

    def _show_start(self, full_result: Message, remark: str, tokens: int) -> None:
        header = f"[The start of {len(full_result.text)} characters; {remark}.]"
        text = f"{header}\n{start_of(full_result.text, tokens)}"
        self.result = attrs.evolve(full_result, text=text)

    async def _save_to_workspace(self, text: str) -> str | None:
        """Save the full result as a file, and return text that tells the model how to read it."""
        if (workspace := self._toolbox.workspace) is None:
            return None
        try:
            return await workspace._actorkit_save_result(text)
        except ToolError as error:
            self.run.warn("workspace", f"a large result could not be kept: {error}")
            return None

    async def _wait_for_approval(self, arguments: str) -> None:
        def on_waiting() -> None:
            self.is_waiting = not (self._is_recorded or self.decisions.has("beginning"))

        action, call = self.action, attrs.evolve(self._parsed, arguments=arguments)
        self.is_awaiting_approval = True
        try:
            decision = await wait_for_decision(
                self.run.agent, call, action.approval_timeout, action.parse, on_waiting
            )
        except TimeoutError:
            self.is_awaiting_approval = False
            raise self._not_approved("nobody approved it in time.") from None
        self.is_awaiting_approval = False
        reason = decision.reason.strip() and f" The reason: {decision.reason}"
        if not decision.granted:
            raise self._not_approved(f"approval was denied.{reason}")
        if decision.arguments is not None:
            self._parse(ToolCall(call.name, decision.arguments))
            self._approver_remark = f"[Approved with the arguments {decision.arguments}.{reason}]\n"
        elif reason:
            self._approver_remark = f"[Approved.{reason}]\n"

    def _not_approved(self, reason: str) -> ToolError:
        self._is_denied = True
        if self.has_siblings and self.run.feed is not None:
            # The result comes only with those of the other calls, which may wait for days.
            self.run.feed.invalidate()
        return ToolError(f"Not run: {reason}")

    async def _run_action(self) -> str:
        return self._text_of(await self.action.perform(self, self.arguments))

    def _text_of(self, result: ToolResult) -> str:
        # The attachments are only in the tool's own record, so that they are stored once.
        if isinstance(result, str):
            return result
        self._attachments = result.attachments
        return result.text

    async def _perform_with_deadline(self) -> str:
        if self.action.kind in ("worker", "local"):
            return await self._run_action()
        if (left := self.run.seconds_for_tools) <= 0:
            raise ToolError("Not run: the time for this task is up.")
        began = self.run.clock()
        try:
            with anyio.CancelScope(deadline=began + left):
                return await self._run_action()
        finally:
            self.seconds = self.run.clock() - began
        raise ToolError("Cut off: the time for this task is up. It may have taken effect.")


def _was_passed_on(decisions: Decisions) -> bool:
    """Whether an earlier run has begun the call, or has requested approval for it."""
    return decisions.has("beginning") or decisions.has("approval")


def create_calls(
    run: AgentRun, toolbox: Toolbox, tool_calls: tuple[ToolCall, ...]
) -> list[CallExecutor]:
    context, policy = run.context, run.policy
    token_limit: float = math.inf
    if policy.result_tokens is not None:
        token_limit = min(policy.result_tokens, context.window * _RESULTS_SHARE / len(tool_calls))
        token_limit = max(context.unscaled(token_limit), _MIN_RESULT_TOKENS)
    return [
        CallExecutor(run, toolbox, each, token_limit, number)
        for number, each in enumerate(tool_calls)
    ]


async def execute_calls(
    run: AgentRun, calls: list[CallExecutor], allowed: Collection[str] | None
) -> None:
    for call in calls[_MAX_CALLS:]:
        call.set_result(f"Not run: make at most {_MAX_CALLS} calls at once.", "error")
    ready = [call for call in calls if call.result is None and call.prepare(allowed)]
    external = [call for call in ready if call.action.kind != "local"]
    if workers := [call for call in external if call.action.kind == "worker"]:
        share = run.meter.share(len(workers), final_input=run.context.tokens())
        for call in workers:
            call.share = call.decisions.decide("share of the budget", share, BudgetShare)
    if len(external) > 1:
        for call in external:
            call.has_siblings = True
        await gather(*(partial(_branch, call, call.tool_call) for call in external))
    elif external:
        await external[0].execute()
    for call in ready:
        if call.action.kind == "local":
            await call.execute()


@stored_as("_branch")
async def _branch(call: CallExecutor, tool_call: ToolCall) -> None:
    # The journal identifies a branch by its arguments that are data, so `tool_call` is needed.
    await call.execute()
