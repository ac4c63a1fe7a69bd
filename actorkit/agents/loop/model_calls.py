"""Makes each step's call of the model, through the middleware, and streams the reply."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import Literal

import anyio
import attrs

from ...base import NotRecorded, stored_as
from ..decisions import Decisions, replay_only
from ..errors import Refusal
from ..messages import Delta, Message, Reply, Request, Thinking, ToolSpec
from ..middleware import chained, checked, hooks_of
from ..models.model import ReplyListener
from ..run_state import AgentRun
from ..usage import Usage

RequestParts = tuple[
    tuple[Message, ...], str, tuple[ToolSpec, ...], Literal["auto", "none", "required"], int | None
]


@stored_as("_Step")
@attrs.frozen
class _StepRequest(Request):
    """A request that the journal identifies by the progress of the run, not by its content.

    `course` is a digest of the prompt, the replies so far, and which calls succeeded. A deploy may
    change the instructions, the tools or the truncation of results while a call waits for approval.
    The recorded replies that led to that call must still match.
    """

    course: str = ""

    def _actorkit_hints(self, model: str) -> dict[str, str]:
        return {}  # A deploy may also change the model.

    def _actorkit_identity(self) -> str:
        return self.course


def make_request(parts: RequestParts, course: str | None) -> Request:
    """Without a `course`, the journal identifies the request by its content."""
    return Request(*parts) if course is None else _StepRequest(*parts, course)


@stored_as("WrappedReply")
@attrs.frozen
class _WrappedReply:
    """What came out of the middleware. A durable run records it, so a re-run acts on it too."""

    reply: Reply
    usage: Usage
    """The usage of all the calls that the middleware has let through."""
    is_refusal: bool = False
    is_request_unchanged: bool = False
    """Whether the model was asked once, with the request that the step made."""


def _unwrapped(reply: Reply) -> _WrappedReply:
    return _WrappedReply(reply, reply.usage, is_request_unchanged=True)


class ModelCaller(ReplyListener):
    def __init__(self, run: AgentRun) -> None:
        self._run, self._hooks = run, hooks_of(run.middleware, "wrap_model")
        self._pieces: list[str] = []
        self.interrupted_text = ""
        self.has_asked = False
        """Whether the model has given any reply."""

    async def ask(self, request: Request, attempt: int, is_step_recorded: bool) -> Reply:
        """Return the reply, and count its usage. Raise `Refusal` if a middleware has."""
        run = self._run
        if self._pieces:  # The call before this one failed, and middleware has caught the error.
            await self._show_only("")
        try:
            if not self._hooks and not run.decisions.has("middleware"):
                wrapped = _unwrapped(await run.model(request, self))
            else:
                wrapped = await self._ask_unless_recorded(request, attempt, is_step_recorded)
        except anyio.get_cancelled_exc_class():
            self._end_unfinished_reply(request)
            raise
        usage, self._pieces = wrapped.usage, []
        if usage.requests:
            self.has_asked, run.unsent_steering = True, []
        run.meter.add(usage, 1)
        if wrapped.is_refusal:
            raise Refusal(wrapped.reply.text)
        # With several requests, the usage includes failed attempts.
        if wrapped.is_request_unchanged and usage.requests == 1:
            run.context.calibrate(usage.input_tokens)
        return wrapped.reply

    def _end_unfinished_reply(self, request: Request) -> None:
        run, text, self._pieces = self._run, "".join(self._pieces), []
        if not text.strip():
            return
        run.meter.add(run.model._actorkit_usage_of_unfinished(request, text), 0)
        if self._hooks:  # The middleware has not seen this text, and might have refused it.
            run.publish(Delta("", restarted=True))
        else:
            self.interrupted_text = text
            run.context.add(Message("assistant", text, status="interrupted"))

    async def _ask_unless_recorded(
        self, request: Request, attempt: int, is_step_recorded: bool
    ) -> _WrappedReply:
        step = self._run.decisions
        if not step.has("middleware") and (is_step_recorded or step.may_be_format_1):
            # A deploy has added middleware, which must not change a reply that was acted on.
            with suppress(NotRecorded), replay_only():
                return _unwrapped(await self._run.model(request, self))
        step.decide("middleware", True)
        wrapped = await self._ask_through_middleware(request, attempt)
        await self._show_only("" if wrapped.is_refusal else wrapped.reply.text)
        return wrapped

    async def _ask_through_middleware(self, request: Request, attempt: int) -> _WrappedReply:
        decisions = Decisions("agent reply", self._run.progress_digest(), attempt)
        decisions.decide("beginning", True)
        wrapped = _WrappedReply(Reply(), Usage())
        if decisions.has("reply"):
            await decisions.replay(partial(self._run_middleware, request, []))
        else:
            spent: list[Usage] = []
            try:
                with decisions.branch():
                    wrapped = await self._run_middleware(request, spent)
            except BaseException:
                for usage in spent:
                    self._run.meter.add(usage, 0)
                raise
        wrapped = decisions.decide("reply", wrapped, _WrappedReply)
        decisions.close_branch()
        return wrapped

    async def _run_middleware(self, request: Request, spent: list[Usage]) -> _WrappedReply:
        sent: list[Request] = []

        async def call_model(changed: Request) -> Reply:
            sent.append(checked(changed, Request, "wrap_model"))
            if isinstance(request, _StepRequest) and not isinstance(changed, _StepRequest):
                fields = attrs.asdict(changed, recurse=False)
                changed = _StepRequest(**fields, course=request.course)
            await self._show_only("")
            reply = await self._run.model(changed, self)
            spent.append(reply.usage)
            return reply

        try:
            reply = await chained(self._hooks, self._run.agent, call_model)(request)
            reply, is_refusal = checked(reply, Reply, "wrap_model"), False
        except Refusal as refusal:
            reply, is_refusal = Reply(str(refusal)), True
        usage = sum(spent[1:], spent[0]) if spent else Usage()
        return _WrappedReply(reply, usage, is_refusal, len(sent) == 1 and sent[0] is request)

    async def _show_only(self, text: str) -> None:
        """Make the streamed text equal to `text`."""
        if (shown := "".join(self._pieces)) != text:
            await self(Delta(text, restarted=bool(shown)))

    async def __call__(self, delta: Delta) -> None:
        if delta.restarted:
            self._pieces.clear()
        self._pieces.append(delta.text)
        await self._run.send_delta(delta)

    def on_thinking(self, thinking: Thinking) -> None:
        self._run.publish(thinking)
