"""The calls of one reply. Whatever happens, each of them gets exactly one result."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Literal

import anyio

from supervisors.errors import lone_error

from ...core.strand import current_strand
from ...flow.branches import gather
from ..approvals import is_approved
from ..errors import ToolError
from ..messages import Message, ToolCall, sendable, start_of, tokens_in
from ..tooling.actions import NAME, Action, Arguments
from ..tooling.shapes import rendered

if TYPE_CHECKING:
    from ..budget import Budget
    from ..result import StopReason
    from .run import Run

_MOST_CALLS = 64
_ROOM_FOR_RESULTS = 0.3
"""Of the window, for one reply's."""
_LEAST_ROOM = 50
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

    def __init__(self, run: Run, asked: ToolCall, room: float) -> None:
        self.run, self.asked = run, asked
        self.room = int(min(room, 1e9))
        """How many tokens of its result are shown."""
        self.result: Message | None = None
        self.whole: Message | None = None
        """The result, where only a part of it is shown."""
        self.seconds = 0.0
        self.share: Budget | StopReason = "steps"
        """Of a worker."""
        self.began = False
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
            if allowed is not None and name not in allowed:
                raise ToolError(f"{name} is not available now.")
            self.action = actions[name]
            self.arguments = self.action.parse(text)
        except ToolError as mistake:
            self.settle(str(mistake), "error")
        return self.result is None

    async def carry_out(self) -> None:
        try:
            rule = self.action.to_approve
            if rule is not None and (values := await rule(self.arguments)) is not None:
                await self._wait_for_approval(values)
            self.began = True
            text = await self._in_time()
        except Exception as failure:
            current_strand().loop.scrub(failure)
            error = lone_error(failure)
            is_worded = isinstance(error, ToolError)
            self.settle(str(error) if is_worded else f"{type(error).__name__}: {error}", "error")
        else:
            self.settle(text)
            if self.whole is not None and self.run.toolbox.workspace is not None:
                await self._put_away(self.whole.text)

    def settle(self, text: str, status: Literal["ok", "error", "interrupted"] = "ok") -> None:
        text = sendable(text) if text.strip() else "(nothing)"
        self.result = Message("tool", text, call_id=self.asked.id, status=status)
        is_paged = status == "ok" and self.action.kind == "pager"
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

    async def _put_away(self, text: str) -> None:
        assert self.run.toolbox.workspace is not None
        try:
            where = await self.run.toolbox.workspace._keep_result(self, text)
        except ToolError as error:
            self.run.warn("workspace", f"a large result could not be kept: {error}")
        else:
            self._show_part(where, self.room // 5)

    async def _wait_for_approval(self, values: Arguments) -> None:
        request = self.action.spec.name, rendered(values), self.action.approval_timeout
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


def calls_of(run: Run, asked: tuple[ToolCall, ...]) -> list[Call]:
    context, policy = run.context, run.policy
    room: float = math.inf
    if policy.result_tokens is not None:
        room = min(policy.result_tokens, context.window * _ROOM_FOR_RESULTS / len(asked))
        room = max(context.unscaled(room), _LEAST_ROOM)
    return [Call(run, each, room) for each in asked]


async def carry_out(run: Run, calls: list[Call], allowed: Collection[str] | None) -> None:
    for call in calls[_MOST_CALLS:]:
        call.settle(f"Not run: make at most {_MOST_CALLS} calls at once.", "error")
    ready = [call for call in calls if call.result is None and call.prepare(allowed)]
    outside = [call for call in ready if call.action.kind != "local"]
    if workers := [call for call in outside if call.action.kind == "worker"]:
        share = run.meter.share(len(workers), final_input=run.context.tokens())
        for call in workers:
            call.share = share
    if len(outside) > 1:
        await gather(*(partial(_branch, call, call.asked) for call in outside))
    elif outside:
        await outside[0].carry_out()
    for call in ready:
        if call.action.kind == "local":
            await call.carry_out()


async def _branch(call: Call, asked: ToolCall) -> None:
    """In a durable turn's record, a branch is known by those of its arguments that are data."""
    await call.carry_out()


def close(call: Call) -> Message:
    if call.result is None:
        text = "Interrupted. It may have taken effect." if call.began else "Interrupted. Not run."
        call.settle(text, "interrupted")
    assert call.result is not None
    return call.result
