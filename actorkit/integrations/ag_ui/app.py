"""The ASGI app, which finds the caller's conversation and answers with a stream or an error."""

from __future__ import annotations

import inspect
import logging
import math
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, contextmanager
from typing import Any
from urllib.parse import quote

import anyio
import attrs
from attrs.validators import and_, instance_of, max_len, min_len, optional
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from actorkit import ActorStopped, Family, MailboxFull, Ref, StoreError
from actorkit.agents import Agent, Team, follow

from .events import ClientView
from .requests import read_run_request
from .runs import AgentRef, StreamedRun
from .sse import EventStream

logger = logging.getLogger("actorkit.ag_ui")

_MAX_HISTORY = 5000
_MAX_STREAMS_PER_KEY = 32
_MAX_SECONDS_TO_ACCEPT = 10
# The reference client refuses an event of more than 10 MB.
_MAX_SNAPSHOT_BYTES = 4_000_000
_RETRY_LATER = {"Retry-After": "5"}


@attrs.frozen
class Caller:
    """Who has sent a request. The `authorize` function of `ag_ui_app` returns it.

    In a family, the caller's conversation is `family[key].options(session=session)`. A single agent
    keeps its users apart with sessions that are named `key` or `key/session`, in which the key is
    percent-encoded. A request can see and decide only what belongs to its own conversation.

    Args:
        key: Identifies the user, in 1 to 1,000 characters. Take it from the login, and never from
            the thread id, which the client chooses.
        deps: The `deps` of a run that this request starts. A run keeps its deps when a later
            request answers its approval.
        session: Chooses one of this user's conversations. It is safe to pass the thread id,
            because the same session under another key is another conversation. With None, all the
            user's threads share one conversation.
        can_approve: Whether the user decides the calls that wait for approval. If false, the user
            gets no interrupt, a request with `resume` gets the status 403, and the stream stays
            open until your own code calls `decide`.

    Raises:
        TypeError: `key` or `session` is not text, or `can_approve` is not a bool.
        ValueError: `key` is empty or too long.
    """

    key: str = attrs.field(validator=and_(instance_of(str), min_len(1), max_len(1000)))
    deps: object = attrs.field(default=None, kw_only=True, repr=False)
    session: str | None = attrs.field(
        default=None, kw_only=True, validator=optional(instance_of(str))
    )
    can_approve: bool = attrs.field(default=True, kw_only=True, validator=instance_of(bool))


Authorize = Callable[[Request, str], Caller | Awaitable[Caller]]


def ag_ui_app(
    agents: Ref[Agent[object, Any] | Team[Any]] | Family[Agent[object, Any] | Team[Any]],
    *,
    authorize: Authorize,
    history: int = 200,
    max_body_bytes: int = 10_000_000,
    max_streams: int = 1000,
    keep_alive: float = 15,
) -> ASGIApp:
    """Return an ASGI app that serves agents over AG-UI 1.0, with server-sent events.

    The app takes only two things from a request: the last message, if it is a new message from the
    user, and `resume`. Earlier messages, system and developer messages, `state`, `tools`, `context`
    and `forwardedProps` never reach the agent. A run continues if its client disconnects. The app
    runs on asyncio and on trio.

    Args:
        agents: An agent or a team, or a family of either. The app must run on the event loop of
            their system.
        authorize: A function that takes the Starlette request and the thread id, and returns a
            `Caller`. It may be async, and a plain function must not block. To refuse, it raises
            Starlette's or FastAPI's `HTTPException` with the status 401 or 403. Its other errors go
            to the logger `actorkit.ag_ui`. The body has already been read, so use the headers, the
            cookies or the URL. The client chooses the thread id, so that id proves nothing.
        history: How many of the latest messages a snapshot has, at most 5,000. The model's context
            is not affected.
        max_body_bytes: The size limit of a request's body. The client sends its messages back, so a
            snapshot is cut to about half of this limit, and to about 4 MB at most.
        max_streams: How many responses may be open at once, and how many request bodies may be
            arriving. One key may have 32 open responses.
        keep_alive: After how many idle seconds a stream gets a comment, so that proxies keep it.

    Returns:
        An app with one route, `POST /`. Mount it, or pass it to an ASGI server.

    Raises:
        TypeError: `agents` is not a `Ref` or a `Family`, or `authorize` is not callable.
        ValueError: A limit is out of range.

    **Events.** The client gets these events:

    - Text: `TEXT_MESSAGE_START`, `TEXT_MESSAGE_CONTENT` and `TEXT_MESSAGE_END`.
    - Thinking: `REASONING_START`, the `REASONING_MESSAGE_*` events and `REASONING_END`.
    - A tool call: `TOOL_CALL_START`, `TOOL_CALL_ARGS` and `TOOL_CALL_END` when the model's reply is
      complete, and later `TOOL_CALL_RESULT`.
    - A result: `RUN_FINISHED`, with the output as `result` and the stop reason as
      `metadata.stopReason`.
    - A call that needs approval: `RUN_FINISHED` with the outcome `interrupt`.
    - `ref.interrupt()`: `RUN_FINISHED` with the outcome `cancelled`.
    - A failure: `RUN_ERROR`, with the code `run_failed`, `unsupported_attachment` or `unavailable`.

    The tool calls of workers and of a team's members, and the thinking of members, are not part of
    the transcript. The client gets them while they happen, but not after a reload. The exception is
    a call that is waiting for approval.

    **Snapshots.** A client must apply `MESSAGES_SNAPSHOT`, which replaces its messages. The server
    sends a snapshot when a prompt enters the conversation and before the run ends. It also sends a
    snapshot when a model call is retried, when a client reconnects, and when a client has fallen
    far behind. A snapshot gives the user's message a new id, which begins with `actorkit-`. Prompts
    that are still waiting are at the end of the snapshot.

    **Interrupts.** The interrupts are in `outcome.interrupts` of `RUN_FINISHED`. Each has the
    `toolCallId`, and its `metadata` has the `tool` and the `arguments` as JSON text. The answers
    are the list `resume` at the top level of the next request's body. An answer has the
    `interruptId`, a `status` and a `payload`. The status "cancelled" denies the call. With the
    status "resolved", the payload has `approved`, and may have a `reason` and the object
    `editedArgs`. If the payload has any other field, or the new arguments do not fit the tool, the
    response is 422 and the call keeps waiting.

    An answer to an interrupt that is not waiting in the caller's conversation is ignored. Calls
    that are still undecided come back as interrupts. The same request may also carry a new message,
    which runs next.

    **Repeated requests.** A prompt is identified by its message's id and text. `runId` does not
    count, because the reference client makes a new `runId` for each attempt. A durable agent
    remembers a prompt for `Retention(message_ids=...)`, which is a day by default. Any other agent
    remembers its last 10,000 prompts.

    A request without a prompt of its own follows the conversation until no run is in progress. If
    the last run had already ended, `RUN_FINISHED` has no `result`. If that run failed, the response
    ends with `RUN_ERROR`. Such a request waits only one second for a prompt that is queued behind
    the run of another session.

    **Attachments.** A part with a source of the type `data` becomes an `Attachment`, named by
    `metadata.filename`. A message that has no text gets the prompt "See the attachment." A snapshot
    has the content of the newest attachments, up to 2 MB. It shows any other attachment as text,
    such as `[attachment: receipt.png]`.

    **Errors.** An error response is JSON, with a sentence in `detail`. The statuses 429 and 503
    come with `Retry-After`.

    - 400: The body is not JSON.
    - 401, 403: `authorize` has refused the request, or the caller may not approve calls.
    - 408: The body did not arrive within two minutes.
    - 413: The body is too large, the message has over 100,000 characters, or its attachments have
      over 20 MB.
    - 415: The `Content-Type` is not `application/json`. This check stops a form on another site
      from using a user's cookies.
    - 422: A field, an attachment or an answer to an interrupt is invalid.
    - 429: The key already has 32 open streams, the conversation has 32 waiting prompts, or the
      mailbox is full and the agent has `overflow="reject"`.
    - 500: `authorize` has failed or has returned no `Caller`, or the agent's `run` does not take
      the deps or the attachments.
    - 503: The server has `max_streams` open, the agent has stopped, or the agent did not accept the
      request within ten seconds, as with a full mailbox in a family.
    """
    if not isinstance(agents, Ref | Family):
        raise TypeError(
            f"ag_ui_app takes the result of system.spawn or system.family, not {agents!r:.100}"
        )
    if not callable(authorize):
        raise TypeError(f"authorize takes a function that returns a Caller, not {authorize!r:.100}")
    counts = {"history": history, "max_body_bytes": max_body_bytes, "max_streams": max_streams}
    for name, count in counts.items():
        if not (isinstance(count, int) and count > 0):
            raise ValueError(f"{name} must be a positive whole number, not {count!r}")
    if history > _MAX_HISTORY:
        raise ValueError(f"history must be at most {_MAX_HISTORY:,}, not {history:,}")
    if not (isinstance(keep_alive, int | float) and 0 < keep_alive < math.inf):
        raise ValueError(f"keep_alive must be a positive number of seconds, not {keep_alive!r}")
    endpoint = _Endpoint(agents, authorize, history, max_body_bytes, max_streams, keep_alive)
    return Starlette(routes=[Route("/", endpoint, methods=["POST"])])


@attrs.define(eq=False)
class _Endpoint:
    agents: AgentRef | Family[Agent[object, Any] | Team[Any]]
    authorize: Authorize
    history: int
    max_body_bytes: int
    max_streams: int
    keep_alive: float
    streams: Counter[str] = attrs.Factory(Counter)
    """How many responses each key has open."""
    bodies_being_read: int = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with AsyncExitStack() as stack:
            try:
                run = await self._accept(Request(scope, receive), stack)
            except ClientDisconnect:
                return
            except Exception as error:
                return await _error_response(error)(scope, receive, send)
            await EventStream(send, self.keep_alive).serve(run.stream, receive)

    async def _accept(self, request: Request, stack: AsyncExitStack) -> StreamedRun:
        """Do all that can fail with an HTTP status, before the response begins."""
        if self.bodies_being_read >= self.max_streams:
            raise HTTPException(503, "The server is reading too many requests.", _RETRY_LATER)
        self.bodies_being_read += 1
        try:
            asked = await read_run_request(request, self.max_body_bytes)
        finally:
            self.bodies_being_read -= 1
        answer = self.authorize(request, asked.thread_id)
        caller = await answer if inspect.isawaitable(answer) else answer
        if not isinstance(caller, Caller):
            raise TypeError(f"authorize must return a Caller, not {type(caller).__name__}")
        if asked.decisions and not caller.can_approve:
            raise HTTPException(403, "You may not decide on tool calls.")
        stack.enter_context(self._counted_as_stream(caller.key))
        ref, session = self._conversation_of(caller)
        # The client sends each snapshot back with its next request, so a snapshot must fit there.
        snapshot_bytes = min(self.max_body_bytes // 2, _MAX_SNAPSHOT_BYTES)
        view = ClientView(ref.path, asked.message_ids, self.history, snapshot_bytes)
        with anyio.move_on_after(_MAX_SECONDS_TO_ACCEPT):
            # Following begins before the prompt is sent, so that no update of its run is missed.
            updates = await stack.enter_async_context(follow(ref, limit=view.transcript_limit))
            run = StreamedRun(ref, asked, updates, view, can_approve=caller.can_approve)
            await run.start(session, caller.deps)
            return run
        raise HTTPException(503, "The agent is busy. Try again later.", _RETRY_LATER)

    def _conversation_of(self, caller: Caller) -> tuple[AgentRef, str | None]:
        session = caller.session or None
        if isinstance(self.agents, Family):
            return self.agents[caller.key].options(session=session), session
        # The quoted key has no slash, so no choice of a session leads to another key's session.
        key = quote(caller.key, safe="")
        session = key if session is None else f"{key}/{session}"
        return self.agents.options(session=session), session

    @contextmanager
    def _counted_as_stream(self, key: str) -> Iterator[None]:
        if self.streams[key] >= _MAX_STREAMS_PER_KEY:
            raise HTTPException(429, "You have too many open streams.", _RETRY_LATER)
        if self.streams.total() >= self.max_streams:
            raise HTTPException(503, "The server has too many open streams.", _RETRY_LATER)
        self.streams[key] += 1
        try:
            yield
        finally:
            self.streams[key] -= 1
            if not self.streams[key]:
                del self.streams[key]


def _error_response(error: Exception) -> JSONResponse:
    if isinstance(error, HTTPException):
        refusal = error
    elif isinstance(error, MailboxFull):
        refusal = HTTPException(429, "Too many messages are waiting.", _RETRY_LATER)
    elif isinstance(error, ActorStopped | StoreError):
        logger.warning("an AG-UI request found the agent unavailable: %s", error)
        refusal = HTTPException(503, "The agent is not available.", _RETRY_LATER)
    else:
        logger.error("an AG-UI request failed", exc_info=error)
        refusal = HTTPException(500, "The server failed.")
    return JSONResponse({"detail": refusal.detail}, refusal.status_code, refusal.headers)
