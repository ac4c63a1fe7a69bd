"""The calls of one reply. Whatever happens, each of them gets exactly one result."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Literal

import anyio

from supervisors.utils import unwrap_single_error

from ...base import DataError, NotRecorded, ReplayDiverged, stored_as
from ...flow import gather
from ...journal import current_journal
from ...waitgraph import current_wait_node
from ..approvals import has_recorded_request, is_approved
from ..budget import Share
from ..decisions import Decisions
from ..errors import ToolError
from ..messages import Message, ToolCall, sendable, start_of, tokens_in
from ..tooling.actions import NAME, Action, Arguments
from ..tooling.shapes import rendered

if TYPE_CHECKING:
    from .run import AgentRun

_MOST_CALLS = 64
_ROOM_FOR_RESULTS = 0.3
"""Of the window, for one reply's."""
_LEAST_ROOM = 50
_CUT_OFF_AND_CHANGED = "Cut off, and the tool has changed since. It may have taken effect."
_USABLE_ID = re.compile(r"[a-zA-Z0-9_-]{1,40}")


def tidied(
    calls: tuple[ToolCall, ...], earlier: Iterable[Message], serial: int
) -> tuple[ToolCall, ...]:
    """With ids that differ from all others, and ids and names that every provider takes back."""
    taken, tidy = {message.call_id for message in earlier}, []
    for number, call in enumerate(calls):
        is_usable = call.id not in taken and _USABLE_ID.fullmatch(call.id)
        taken.add(id := call.id if is_usable else next(_new_ids(serial, number, taken)))
        name = call.name if NAME.fullmatch(call.name) else re.sub(r"\W", "_", ascii(call.name))[:64]
        tidy.append(ToolCall(name, sendable(call.arguments), id))
    return tuple(tidy)


def _new_ids(serial: int, number: int, taken: set[str]) -> Iterator[str]:
    ids = (f"call_{serial}_{each}" for each in range(number, number + len(taken) + 1))
    return (id for id in ids if id not in taken)


class Call:
    """One call on its way to a result."""

    def __init__(self, run: AgentRun, asked: ToolCall, room: float, number: int) -> None:
        self.run, self.asked, self._number = run, asked, number
        self.room = int(min(room, 1e9))
        """How many tokens of its result are shown."""
        self.result: Message | None = None
        self.whole: Message | None = None
        """The result, where only a part of it is shown."""
        self.seconds = 0.0
        self.share: Share = "steps"
        """Of a worker."""
        self.decisions = Decisions("agent call", run.course(), number)
        self.began = self.decisions.has("beginning")
        self._is_recorded = self.decisions.has("outcome")
        self._is_paged = self.decisions.has("paging")
        self.action: Action
        self.arguments: Arguments

    def prepare(self, allowed: Collection[str] | None) -> bool:
        """Whether the model has made no mistake."""
        name, text, actions = self.asked.name, self.asked.arguments, self.run.toolbox.actions
        try:
            if name in actions and actions[name].kind == "relay":
                given = actions[name].parse(text)
                name, text = str(given.get("name"))[:100], rendered(given.get("arguments", {}))
            if name not in actions:
                listed = ", ".join(each.name for each in self.run.toolbox.specs)
                raise ToolError(f"There is no tool {name}. There are: {listed}")
            if allowed is not None and name not in allowed and not self.began:
                raise ToolError(f"{name} is not available now.")
            self.action = actions[name]
            if self.action.kind == "pager":
                self._is_paged = self.decisions.keep("paging", True)
            self.arguments = self.action.parse(text)
        except ToolError as mistake:
            self._conclude(_CUT_OFF_AND_CHANGED if self.began else str(mistake), "error")
        else:
            if self._is_recorded and not (self.began or self.decisions.has("approval")):
                self._conclude("", "error")  # It was refused, which only a deploy could change.
        return self.result is None

    async def carry_out(self) -> None:
        if self._is_recorded:
            await self.decisions.replay(self._perform)
            self._conclude("", "ok")
        else:
            await self._carry_out_and_record()
        if self.whole is not None and self.whole.status == "ok":
            decisions = Decisions("large result", self.run.course(), self._number)
            put_away = partial(self._put_away, self.whole.text)
            if (where := await decisions.keep_result("place", put_away)) is not None:
                self._show_part(where, self.room // 5)

    async def _carry_out_and_record(self) -> None:
        """The outcome is written with the tool's own record, so a kill cannot separate the two."""
        was_cut_off = self.began
        try:
            with self.decisions.lane(flush_later=True):
                text = await self._perform()
        except Exception as failure:
            if (journal := current_journal()) is not None:
                if journal.control.is_held_back():
                    raise  # The store has failed, and the turn will run again.
                await journal.control.cancel_if_caused_by_stop(failure)
            current_wait_node().loop.scrub(failure)
            error = unwrap_single_error(failure)
            if isinstance(error, ReplayDiverged) and was_cut_off:
                self.run.warn("tool", str(error))  # Its advice is for the developer.
                error = ToolError(_CUT_OFF_AND_CHANGED)
            is_worded = isinstance(error, ToolError)
            self._conclude(str(error) if is_worded else f"{type(error).__name__}: {error}", "error")
        else:
            self._conclude(text, "ok")
        await self.decisions.flush()

    async def _perform(self) -> str:
        decisions = self.decisions
        if decisions.may_be_format_1 and (text := await self._result_in_format_1()) is not None:
            return text
        if decisions.has("approval") or not self.began:
            rule = self.action.to_approve
            values = None if rule is None else await rule(self.arguments)
            if decisions.has("approval") or values is not None:
                # Once it has been asked for, the approval is waited for, even if no rule wants it.
                # If a deploy has changed the values, such as a default, it is asked for anew.
                earlier = decisions.keep("approval", shown := rendered(values))
                await self._wait_for_approval(earlier if values is None else shown)
        self.began = decisions.keep("beginning", True)
        return await self._in_time()

    async def _result_in_format_1(self) -> str | None:
        """Format 1 does not say whether a call had begun, so its tool's record is looked for."""
        if self.began or self.action.kind != "tool" or self.action.to_approve is None:
            return None
        if self.decisions.has("approval") or has_recorded_request():
            return None
        with suppress(NotRecorded), self.decisions.lane(replay_only=True):
            text = await self.action.perform(self, self.arguments)
            self.began = self.decisions.keep("beginning", True)
            return text
        return None

    def _conclude(self, text: str, status: Literal["ok", "error"]) -> None:
        """An outcome that is recorded stands, whatever today's code would say."""
        try:
            text, status = self.decisions.keep("outcome", (sendable(text), status))
        except DataError as error:
            text, status = self.decisions.keep("outcome", (f"DataError: {error}", "error"))
        self.decisions.close_lane()
        self.settle(text, status)

    def settle(self, text: str, status: Literal["ok", "error", "interrupted"] = "ok") -> None:
        text = sendable(text) if text.strip() else "(nothing)"
        self.result = Message("tool", text, call_id=self.asked.id, status=status)
        is_paged = status == "ok" and self._is_paged
        if len(text) > self.room and tokens_in(text) > self.room and not is_paged:
            self.whole = self.result
            self._show_part("the rest was dropped", self.room)

    def _show_part(self, rest: str, tokens: int) -> None:
        assert self.whole is not None
        whole = self.whole
        text = (
            f"[The start of {len(whole.text)} characters; {rest}.]\n{start_of(whole.text, tokens)}"
        )
        self.result = Message("tool", text, call_id=whole.call_id, status=whole.status)

    async def _put_away(self, text: str) -> str | None:
        """Keep the whole result in the workspace, and return how the model can find it."""
        if (workspace := self.run.toolbox.workspace) is None:
            return None
        try:
            return await workspace._keep_result(self, text)
        except ToolError as error:
            self.run.warn("workspace", f"a large result could not be kept: {error}")
            return None

    async def _wait_for_approval(self, arguments: str) -> None:
        request = self.action.spec.name, arguments, self.action.approval_timeout
        try:
            is_granted = await is_approved(self.run.agent, *request)
        except TimeoutError:
            raise ToolError("Not run: nobody approved it in time.") from None
        if not is_granted:
            raise ToolError("Not run: approval was denied.")

    async def _in_time(self) -> str:
        if self.action.kind in ("worker", "local"):
            return await self.action.perform(self, self.arguments)
        if (left := self.run.seconds_for_tools) <= 0:
            raise ToolError("Not run: the time for this task is up.")
        began = self.run.clock()
        try:
            with anyio.CancelScope(deadline=began + left):
                return await self.action.perform(self, self.arguments)
        finally:
            self.seconds = self.run.clock() - began
        raise ToolError("Cut off: the time for this task is up. It may have taken effect.")


def calls_of(run: AgentRun, asked: tuple[ToolCall, ...]) -> list[Call]:
    context, policy = run.context, run.policy
    room: float = math.inf
    if policy.result_tokens is not None:
        room = min(policy.result_tokens, context.window * _ROOM_FOR_RESULTS / len(asked))
        room = max(context.unscaled(room), _LEAST_ROOM)
    return [Call(run, each, room, number) for number, each in enumerate(asked)]


async def carry_out(run: AgentRun, calls: list[Call], allowed: Collection[str] | None) -> None:
    for call in calls[_MOST_CALLS:]:
        call.settle(f"Not run: make at most {_MOST_CALLS} calls at once.", "error")
    ready = [call for call in calls if call.result is None and call.prepare(allowed)]
    outside = [call for call in ready if call.action.kind != "local"]
    if workers := [call for call in outside if call.action.kind == "worker"]:
        share = run.meter.share(len(workers), final_input=run.context.tokens())
        for call in workers:
            call.share = call.decisions.keep("share of the budget", share, Share)
    if len(outside) > 1:
        await gather(*(partial(_branch, call, call.asked) for call in outside))
    elif outside:
        await outside[0].carry_out()
    for call in ready:
        if call.action.kind == "local":
            await call.carry_out()


@stored_as("_branch")
async def _branch(call: Call, asked: ToolCall) -> None:
    """In a durable turn's record, a branch is known by those of its arguments that are data."""
    await call.carry_out()


def close(call: Call) -> Message:
    if call.result is None:
        text = "Interrupted. It may have taken effect." if call.began else "Interrupted. Not run."
        call.settle(text, "interrupted")
    assert call.result is not None
    return call.result
