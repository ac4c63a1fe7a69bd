"""One session with an MCP server. It keeps the listing current, and notices a hung server."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from contextlib import suppress

import anyio
from mcp import Client
from mcp.shared.exceptions import (
    ConnectionClosedError,
    MCPError,
    RequestTimeoutError,
    SessionNotFoundError,
)
from mcp.types import (
    INVALID_PARAMS,
    METHOD_NOT_FOUND,
    CallToolResult,
    ToolListChangedNotification,
)

from supervisors import Backoff
from supervisors.lowlevel import backoff_seconds
from supervisors.utils import Watchable

from ....core import logger, summary, system_random
from ....tools import classify
from ...errors import ToolError
from ...messages import shortened
from ..actions import Arguments, ListedTool, Listing
from .endpoint import McpEndpoint
from .failures import reason_for
from .listing import instructions_for_model, list_tools

_MIN_PROBE_SECONDS, _MAX_PROBE_SECONDS = 1, 10
_LISTING_SECONDS = 30
_PAUSE_AFTER_FAILED_LISTING = 30
# Even if the server announces its changes, the list expires, because a notification can be lost.
_DEFAULT_LIST_LIFETIME = 300
_PAUSE_BETWEEN_ANNOUNCED_LISTINGS = 1
_DRAIN_SECONDS = 2
_LISTEN_BACKOFF = Backoff(1, maximum=60)


class McpSession:
    """The state of one session. `changes` is notified whenever that state changes."""

    _client: Client

    def __init__(self, endpoint: McpEndpoint, call_timeout: float, changes: Watchable) -> None:
        self._endpoint, self._call_timeout, self._changes = endpoint, call_timeout, changes
        self.listing = Listing()
        self.ending: str | None = None
        """Why the session ends, as words that follow the name of the server."""
        self._is_open = self._is_in_doubt = False
        self._calls_in_flight = 0
        self._latest_call_deadline = -math.inf
        self._is_subscribed = self._is_listing = self._has_list_changed = False
        self._is_change_announced = False
        self._listed_at, self._list_lifetime, self._next_listing_at = 0.0, 0.0, -math.inf

    @property
    def is_usable(self) -> bool:
        return self._is_open and self.ending is None and not self._is_in_doubt

    async def run(self, on_open: Callable[[], None]) -> None:
        """Open the session, and return when it has ended."""
        transport = self._endpoint.open(lambda: self._end("closed its connection"))
        # `call_tool` validates a result itself, so that a failure there is not one of the call.
        async with Client(
            transport, cache=None, message_handler=self._on_message, validate_tool_results=False
        ) as self._client:
            self._set_listing(await self._list_tools(), self._client.instructions)
            async with anyio.create_task_group() as tasks:
                for task in (
                    self._listen,
                    self._list_on_demand,
                    self._list_when_announced,
                    self._probe_on_demand,
                ):
                    tasks.start_soon(task)
                self._is_open = True
                try:
                    on_open()
                    await self._until(lambda: self.ending is not None)
                    # Each call may learn that it was refused. Otherwise its outcome is unknown.
                    with anyio.move_on_after(_DRAIN_SECONDS):
                        await self._until(lambda: not self._calls_in_flight)
                finally:
                    self._end("was stopped")
                tasks.cancel_scope.cancel()

    async def call_tool(self, name: str, arguments: Arguments) -> CallToolResult:
        self._calls_in_flight += 1
        self._latest_call_deadline = anyio.current_time() + self._call_timeout
        try:
            result = await self._client.call_tool(name, arguments)
        except BaseException as error:
            self._on_failure(error)
            raise
        finally:
            self._calls_in_flight -= 1
            self._changes.notify()
        if not result.is_error:
            await self._validate(name, result)
        return result

    async def refresh(self) -> None:
        """Wait until the listing is current, or an attempt to list the tools has failed."""

        def is_done() -> bool:
            return not (self._is_listing and self.is_usable)

        await self._until(is_done)  # A listing in progress may be older than the latest change.
        if self.is_usable and self._is_list_stale():
            self._is_listing = True
            self._changes.notify()
            await self._until(is_done)

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._changes.changed()

    def _end(self, reason: str) -> None:
        self.ending = self.ending or reason
        self._changes.notify()

    def _doubt(self) -> None:
        """Hold new calls back until the server has answered a probe."""
        self._is_in_doubt = True
        self._changes.notify()

    def _on_failure(self, failure: BaseException) -> None:
        error = reason_for(failure)
        if isinstance(error, SessionNotFoundError):
            self._end("has forgotten the session")
        elif isinstance(
            error, ConnectionClosedError | TimeoutError | anyio.get_cancelled_exc_class()
        ):
            self._doubt()
        elif isinstance(error, MCPError) and error.code in (INVALID_PARAMS, METHOD_NOT_FOUND):
            self._has_list_changed = True  # The tool may be gone, or have other parameters.

    async def _validate(self, name: str, result: CallToolResult) -> None:
        try:
            # The SDK may have to ask for the schema. If that fails, the result is still good.
            with suppress(MCPError):
                await self._client.session.validate_tool_result(name, result)
        except RuntimeError as error:
            self._has_list_changed = True
            reason = shortened(self._endpoint.scrub.mask(str(error).partition("\n")[0]), 500)
            raise ToolError(f"The tool has run, but its result is invalid. {reason}") from None

    async def _on_message(self, message: object) -> None:
        if isinstance(message, ToolListChangedNotification):
            self._on_announcement()

    def _on_announcement(self) -> None:
        self._has_list_changed = self._is_change_announced = True
        self._changes.notify()

    @property
    def _is_stateless(self) -> bool:
        """Whether the protocol is that of 2026-07-28 or later, which has no `initialize`."""
        return self._client.session.discover_result is not None

    def _is_list_stale(self) -> bool:
        announces_changes = self._is_subscribed or not self._is_stateless
        lifetime = self._list_lifetime or (_DEFAULT_LIST_LIFETIME if announces_changes else 0)
        now = anyio.current_time()
        is_stale = self._has_list_changed or now >= self._listed_at + lifetime
        return is_stale and now >= self._next_listing_at

    def _set_listing(self, tools: tuple[ListedTool, ...], instructions: str | None) -> None:
        self.listing = Listing(tools, instructions_for_model(self._endpoint.name, instructions))

    async def _list_tools(self) -> tuple[ListedTool, ...]:
        self._has_list_changed = False
        tools, self._list_lifetime = await list_tools(self._endpoint.name, self._client)
        self._listed_at = anyio.current_time()
        return tools

    async def _list_on_demand(self) -> None:
        while True:
            await self._until(lambda: self._is_listing)
            try:
                with anyio.fail_after(_LISTING_SECONDS):
                    self.listing = Listing(await self._list_tools(), self.listing.instructions)
            except Exception as failure:
                self._on_failure(failure)
                self._endpoint.scrub(error := reason_for(failure))
                pause = max(classify(error).retry_after or 0, _PAUSE_AFTER_FAILED_LISTING)
                self._has_list_changed, self._next_listing_at = True, anyio.current_time() + pause
                text = "the MCP server %s did not list its tools, so the old list is used: %s"
                logger.warning(text, self._endpoint.name, summary(error))
            self._is_listing = False
            self._changes.notify()

    async def _list_when_announced(self) -> None:
        # `Prefetch` reads the listing without calling `refresh`.
        while True:
            await self._until(lambda: self._is_change_announced and self.is_usable)
            self._is_change_announced = False
            await self.refresh()
            await anyio.sleep(_PAUSE_BETWEEN_ANNOUNCED_LISTINGS)

    async def _listen(self) -> None:
        """Subscribe to changes of the list. An older server sends them without a subscription."""
        tools = self._client.server_capabilities.tools
        if not (self._is_stateless and tools and tools.list_changed):
            return
        for attempt in itertools.count():
            pause = backoff_seconds(_LISTEN_BACKOFF, attempt, system_random())
            try:
                async with self._client.listen(tools_list_changed=True) as changes:
                    if not changes.honored.tools_list_changed:
                        return
                    # The server does not repeat what changed before the subscription began.
                    self._is_subscribed = self._has_list_changed = True
                    async for _ in changes:
                        self._on_announcement()
            except Exception as error:
                if (diagnosis := classify(reason_for(error))).kind == "permission":
                    return  # Each further attempt might ask a person to sign in.
                pause = max(pause, diagnosis.retry_after or 0)
            finally:
                was_subscribed, self._is_subscribed = self._is_subscribed, False
            if was_subscribed:  # The server may have gone, or have been replaced.
                self._has_list_changed = True
                self._doubt()
            await anyio.sleep(pause)

    async def _probe_on_demand(self) -> None:
        seconds = min(max(self._call_timeout, _MIN_PROBE_SECONDS), _MAX_PROBE_SECONDS)
        while self.ending is None:
            await self._until(lambda: self._is_in_doubt)
            # A server with one thread cannot answer during a call, so each call gets its time.
            deadline = max(anyio.current_time() + seconds, self._latest_call_deadline)
            with anyio.CancelScope(deadline=deadline) as limit:
                await self._probe()
            if limit.cancelled_caught:
                self._end("has stopped answering")
            self._is_in_doubt = False
            self._changes.notify()

    async def _probe(self) -> None:
        session = self._client.session
        while True:
            try:
                if not self._is_stateless:
                    await session.send_ping()
                else:  # This version of the protocol has no ping.
                    answer = await session.send_discover(self._client.protocol_version)
                    text = answer.get("instructions")
                    self._set_listing(self.listing.tools, text if isinstance(text, str) else None)
            except RequestTimeoutError:
                continue  # The SDK's own limit may be shorter than the probe's.
            except Exception as failure:
                error = reason_for(failure)
                if isinstance(error, ConnectionClosedError | SessionNotFoundError):
                    self._end("closed its connection")
                elif self._is_stateless and type(error) is MCPError:
                    self._end("no longer accepts this client")
                # Any other error is an answer, which shows that the server is alive.
            return
