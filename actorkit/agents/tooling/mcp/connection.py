"""Keeps a session with an MCP server open, and makes calls through it."""

from __future__ import annotations

import math
from collections.abc import Callable

import anyio
from anyio.abc import TaskStatus
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError
from mcp.types import CallToolResult

from supervisors import Backoff
from supervisors.lowlevel import backoff_seconds
from supervisors.utils import Watchable

from ....actors import Child
from ....base import stored_as
from ....core import logger, summary, system_random
from ....tools import classify
from ...errors import ToolError
from ..actions import Arguments, Listing
from ..results import ToolResult
from .content import error_text, result_for_model
from .endpoint import McpEndpoint
from .failures import ConnectionFailed, reason_for, was_never_sent
from .session import McpSession

_POLL_INTERVAL = 0.5
_RECONNECT_BACKOFF = Backoff(0.1, maximum=5)
_RECONNECT_SECONDS = 30
_MAX_RECONNECT_PAUSE = 3600
_REFRESH_SECONDS = 5
_MAX_SENDS = 3


class Connection:
    """The link to one server, which outlives its sessions."""

    child: Child

    def __init__(self, endpoint: McpEndpoint, call_timeout: float) -> None:
        self._endpoint, self._call_timeout = endpoint, call_timeout
        self._changes = Watchable()
        self.session = McpSession(endpoint, call_timeout, self._changes)
        """The latest session that was opened. It keeps its listing after it has ended."""
        self._has_connected = False
        self._failure: ConnectionFailed | None = None
        """Why the latest attempt to open a session failed, or None if it succeeded."""
        self._is_wanted = anyio.Event()

    @property
    def listing(self) -> Listing:
        return self.session.listing

    async def serve(self, *, task_status: TaskStatus[None]) -> None:
        if self._endpoint.is_remote and self._has_connected:
            task_status.started()
        else:
            await self._run_session(task_status.started)
            if not self._endpoint.is_remote:
                raise ConnectionError(f"the MCP server {self._endpoint.name} {self.session.ending}")
        await self._reconnect_for_ever()

    async def _reconnect_for_ever(self) -> None:
        # A restart cannot bring a remote server back, so an outage must not use up the restart
        # budget.
        name, failures, asked = self._endpoint.name, 0, 0.0
        while True:
            if not failures:
                logger.warning("the MCP server %s %s: connecting again", name, self.session.ending)
            await anyio.sleep(
                max(asked, backoff_seconds(_RECONNECT_BACKOFF, failures, system_random()))
            )
            try:
                await self._run_session(None)
                failures, asked = 0, 0.0
            except ConnectionFailed as error:
                self._failure, diagnosis = error, classify(error)
                self._changes.notify()
                failures, asked = (
                    failures + 1,
                    min(diagnosis.retry_after or 0, _MAX_RECONNECT_PAUSE),
                )
                if diagnosis.kind == "permission":
                    # An attempt may ask a person to sign in, so only a call begins the next one.
                    self._is_wanted = anyio.Event()
                    await self._is_wanted.wait()

    async def _run_session(self, report_start: Callable[[], None] | None) -> None:
        """Return when a session has ended. Raise `ConnectionFailed` if none could be opened."""
        endpoint = self._endpoint
        session = McpSession(endpoint, self._call_timeout, self._changes)
        # The supervisor limits a start, but knows nothing of a later session.
        seconds = math.inf if report_start else endpoint.login_seconds or _RECONNECT_SECONDS

        def on_open() -> None:
            limit.deadline = math.inf
            self.session, self._has_connected, self._failure = session, True, None
            self._changes.notify()
            if report_start is not None:
                report_start()

        try:
            with anyio.fail_after(seconds) as limit:
                await session.run(on_open)
        except Exception as failure:
            endpoint.scrub(cause := reason_for(failure))
            text = f"the MCP server {endpoint.name} failed: {summary(cause)}"
            if self.session is not session:
                if isinstance(cause, ConnectionClosedError) and not endpoint.is_remote:
                    text = f"the MCP server {endpoint.name} failed: {endpoint.explain_early_exit()}"
                raise ConnectionFailed.caused_by(text, cause) from cause
            logger.warning("%s", text)

    async def refresh(self) -> None:
        # A step of an agent does not need the server, so a slow server must not hold it up.
        with anyio.move_on_after(_REFRESH_SECONDS):
            await self.session.refresh()

    @stored_as("_Link.call")
    async def call(self, server: str, name: str, arguments: Arguments) -> ToolResult:
        # In the journal, the `server` argument distinguishes this server's calls from another's.
        try:
            result = await self._send(name, arguments)
        except Exception as error:
            self._endpoint.scrub(error)
            raise
        if result.is_error:
            raise ToolError(error_text(result, self._endpoint.scrub))
        return result_for_model(result)

    async def _send(self, name: str, arguments: Arguments) -> CallToolResult:
        title = f"the MCP server {self._endpoint.name}"
        for _ in range(_MAX_SENDS):
            session = await self._usable_session()
            try:
                return await session.call_tool(name, arguments)
            except Exception as failure:
                error = reason_for(failure)
            # The call is sent again only if the server cannot have begun it.
            if isinstance(error, SessionNotFoundError) or was_never_sent(error):
                continue
            if isinstance(error, ConnectionClosedError):
                text = f"{title} went away, so the call may or may not have taken effect"
                raise ConnectionError(text) from error
            raise error
        raise ConnectionError(f"{title} did not accept the call, so it was not made") from error

    async def _usable_session(self) -> McpSession:
        earlier = self._failure
        while not self.session.is_usable:
            if self.child._node.terminating:
                raise ConnectionError(f"the MCP server {self._endpoint.name} has stopped")
            if (failure := self._failure) is not None:
                kind = classify(failure).kind
                # The credentials may have changed, so an earlier denial does not count.
                if kind == "rate_limit" or (kind == "permission" and failure is not earlier):
                    raise ConnectionFailed.caused_by(str(failure), failure)
            self._is_wanted.set()
            with anyio.move_on_after(_POLL_INTERVAL):
                await self._changes.changed()
        return self.session
