"""Connects a turn to the request that waits for it.

The turn runs in a task of its own, so a slow client never holds up the actor. Since version
2026-07-28 of the protocol, a server asks a question by ending the request, and the client sends the
answer in a new request. One call may therefore span several requests, and is paused between them.
"""

from __future__ import annotations

import math
import secrets
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import anyio
from anyio.abc import TaskGroup
from mcp.server import Extension
from mcp.types import CallToolResult, ElicitRequest, InputRequiredResult, InputResponses

from actorkit.agents import Approval

from .approvals import question_about, reason_to_deny
from .expose import Expose, RequestContext, Target
from .results import failure, sendable

Work = Callable[[], Awaitable[CallToolResult]]
Response = CallToolResult | InputRequiredResult

_MAX_UNSENT_REPORTS = 1000
_MAX_REPORT_LENGTH = 10_000
_MAX_PAUSED_CALLS = 1000


class ExposedCall:
    def __init__(self, tool: Expose, target: Target) -> None:
        self.tool, self.target = tool, target
        self.scope = anyio.CancelScope()
        self.token = ""
        """The `request_state` with which the client resumes the call after its latest pause."""
        self.questions: dict[str, Approval] = {}
        self._answers: dict[str, str | None] = {}
        self._result: CallToolResult | None = None
        self._unsent: deque[str] = deque(maxlen=_MAX_UNSENT_REPORTS)
        self._sent = 0
        self._changed = anyio.Event()

    # The turn's side.

    async def run(self, work: Work) -> None:
        try:
            self._result = await work()
        finally:
            self._result = self._result or failure("The server is shutting down.")
            self._notify()

    def report(self, text: str) -> None:
        self._unsent.append(sendable(text[:_MAX_REPORT_LENGTH]))
        self._notify()

    async def ask(self, approval: Approval) -> str | None:
        """Pause the call with a question. Return None, or the reason for denying the approval."""
        self.questions[approval.id] = approval
        self._notify()
        while approval.id in self.questions:
            await self._changed.wait()
        return self._answers.pop(approval.id)

    # The request's side.

    async def wait(self, context: RequestContext) -> CallToolResult | None:
        """Send progress until there is a result, or return None as soon as there is a question."""
        while True:
            if self._unsent:
                text, self._sent = self._unsent.popleft(), self._sent + 1
                if context.protocol_version is not None:  # A direct `call_tool` has no client.
                    await context.report_progress(self._sent, message=text)
            elif self._result is not None or self.questions:
                return self._result
            else:
                await self._changed.wait()

    def answer(self, id: str, reason: str | None) -> None:
        if self.questions.pop(id, None) is not None:
            self._answers[id] = reason
            self._notify()

    def _notify(self) -> None:
        self._changed.set()
        self._changed = anyio.Event()


async def run_within_request(
    call: ExposedCall, work: Work, context: RequestContext
) -> CallToolResult:
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(call.run, work)
        result = await call.wait(context)
    assert result is not None
    return result


class PausableCalls:
    """Runs the calls that may outlast their first request."""

    def __init__(self, tasks: TaskGroup) -> None:
        self._tasks = tasks
        self._paused: dict[str, tuple[ExposedCall, tuple[str, ...]]] = {}
        """By token, each paused call and the ids of the approvals that its client was asked for."""

    async def start(self, call: ExposedCall, work: Work, context: RequestContext) -> Response:
        self._tasks.start_soon(self._run, call, work)
        return await self._respond(call, context)

    async def resume(self, tool: Expose, target: Target, context: RequestContext) -> Response:
        call, asked = self._paused.get(context.request_state or "", (None, ()))
        # The SDK ties the token to the user of its own authentication. This check also covers an
        # application that identifies its users in another way.
        if call is None or call.scope.cancel_called or not _is_same(call, tool, target):
            return failure("This request for approval has expired, or was already answered.")
        del self._paused[call.token]
        call.scope.deadline = math.inf
        responses: InputResponses = context.input_responses or {}
        for id in asked:
            call.answer(id, reason_to_deny(responses.get(id)))
        return await self._respond(call, context)

    async def _run(self, call: ExposedCall, work: Work) -> None:
        try:
            with call.scope:
                await call.run(work)
                await anyio.sleep_forever()  # If the call is paused, its result is kept meanwhile.
        finally:
            self._paused.pop(call.token, None)

    async def _respond(self, call: ExposedCall, context: RequestContext) -> Response:
        is_paused = False
        try:
            while (result := await call.wait(context)) is None:
                if is_paused := len(self._paused) < _MAX_PAUSED_CALLS:
                    return self._pause(call)
                for id in [*call.questions]:
                    call.answer(id, "too many calls are waiting for approval.")
            return result
        finally:
            if not is_paused:
                call.scope.cancel()

    def _pause(self, call: ExposedCall) -> InputRequiredResult:
        call.token = secrets.token_urlsafe()
        self._paused[call.token] = call, tuple(call.questions)
        # A paused call has no request to cancel, so a client that stays away counts as cancelling.
        call.scope.deadline = anyio.current_time() + call.tool.approval_timeout
        return InputRequiredResult(
            input_requests={
                id: ElicitRequest(params=question_about(approval))
                for id, approval in call.questions.items()
            },
            request_state=call.token,
        )


def _is_same(call: ExposedCall, tool: Expose, target: Target) -> bool:
    return (call.tool, call.target.ref, call.target.session) == (tool, target.ref, target.session)


class Pausing(Extension):
    """Gives the server a task group. An extension leaves the application's lifespan as it is."""

    identifier = "local.actorkit/approvals"

    @asynccontextmanager
    async def extension_lifespan(self) -> AsyncIterator[PausableCalls]:
        async with anyio.create_task_group() as tasks:
            yield PausableCalls(tasks)
            tasks.cancel_scope.cancel()
