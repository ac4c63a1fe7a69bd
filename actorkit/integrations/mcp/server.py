"""`mcp_server`, which adds the exposed tools to the SDK's own server."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from mcp import MCPError
from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import Tool

from .approvals import decide_within_request, must_pause_to_ask
from .calls import ExposedCall, Pausing, Response, run_within_request
from .expose import Expose, RequestContext, choose_target
from .results import describe, failure, internal_failure
from .turns import Turn


def mcp_server(*tools: Expose, name: str = "actorkit", **options: Any) -> MCPServer[Any]:
    """Return an MCP server whose tools are agents, or handlers of actors.

    Serve it in the event loop of the actors' system: `await server.run_stdio_async()`,
    `await server.run_streamable_http_async(port=8000)`, or mount `server.streamable_http_app()`.

    Args:
        *tools: What the server offers. Nothing else of an actor can be reached.
        name: The name that clients see.
        **options: Any other options of the SDK's `MCPServer`, such as `instructions`, `auth` and
            `token_verifier`. Logging is left as it is, unless you give a `log_level`.

    Returns:
        The SDK's `MCPServer`, to which you may add tools, resources and prompts of your own.

    Raises:
        TypeError: A tool is not an `Expose`, or the SDK does not know an option.
        ValueError: Two tools have the same name, or the SDK refuses an option.

    **Standard output.** From the start of `run_stdio_async` until the program ends, anything else
    that is written to stdout goes to stderr. The SDK reads each message on stdin whole, without a
    size limit.

    **HTTP.** The server refuses a request with these statuses:

    - 400: The request is not valid JSON-RPC.
    - 401: The server has `auth`, and the request has no valid token.
    - 403: The request has an `Origin` that is not allowed.
    - 413: The request is larger than `max_request_body_size`, which is 4 MiB by default.
    - 421: The request has a `Host` that is not allowed.

    **Limits.**

    - The chunks of one call may have 4 million characters. Beyond that, the turn is interrupted and
      the call fails.
    - One call keeps 1,000 unsent progress notifications. Beyond that, the oldest are dropped.
    - The text of a notification is cut after 10,000 characters.
    - At most 1,000 calls are paused for an answer. Further approvals are denied.
    """
    by_name: dict[str, Expose] = {}
    for tool in tools:
        if not isinstance(tool, Expose):
            raise TypeError(
                "mcp_server takes tools such as Expose(Support, ref) or Expose(Stock.add, ref),"
                f" not {tool!r:.100}"
            )
        _check_is_free(tool.name, by_name)
        by_name[tool.name] = tool
    for own in options.get("tools") or ():
        _check_is_free(own.name, by_name)
    if any(tool.approvals == "ask" for tool in tools):
        options["extensions"] = [*(options.get("extensions") or ()), Pausing()]
    return _Server(by_name, {"name": name, "log_level": None, **options})


def _check_is_free(name: str, exposed: dict[str, Expose]) -> None:
    if name in exposed:
        raise ValueError(f"two tools are named {name!r}: write Expose(..., name=...)")


class _Server(MCPServer[Any]):
    # The SDK would take a tool's schemas from pydantic, which does not know attrs classes. So the
    # exposed tools are kept beside the SDK's own.

    def __init__(self, exposed: dict[str, Expose], options: dict[str, Any]) -> None:
        self._exposed = exposed
        super().__init__(**options)

    def add_tool(
        self, fn: Callable[..., Any], name: str | None = None, *args: Any, **kwargs: Any
    ) -> None:
        _check_is_free(name or fn.__name__, self._exposed)
        super().add_tool(fn, name, *args, **kwargs)

    def remove_tool(self, name: str) -> None:
        if self._exposed.pop(name, None) is None:
            super().remove_tool(name)

    async def list_tools(self) -> list[Tool]:
        return [*map(describe, self._exposed.values()), *await super().list_tools()]

    async def call_tool(
        self, name: str, arguments: dict[str, Any], context: RequestContext | None = None
    ) -> Response:
        if (tool := self._exposed.get(name)) is None:
            return await super().call_tool(name, arguments, context)
        try:
            return await _call(tool, arguments, context or Context(mcp_server=self))
        except (MCPError, ToolError):
            raise  # The application's function has refused the call.
        except Exception as error:  # The SDK would send its text to the client.
            return internal_failure(tool, error)

    async def run_stdio_async(self) -> None:
        try:
            await super().run_stdio_async()
        finally:
            # The SDK diverts stdout only while it serves. What `print` has buffered, and what the
            # actors print as they stop, would otherwise reach the client afterwards.
            with suppress(OSError, ValueError):
                os.dup2(sys.stderr.fileno(), sys.stdout.fileno())


async def _call(tool: Expose, data: dict[str, object], context: RequestContext) -> Response:
    target = await choose_target(tool, context)
    try:
        arguments = tool.schema.parse(data)
    except ValueError as error:
        return failure(str(error))
    call = ExposedCall(tool, target)
    if tool.approvals == "ask" and context.request_state is not None:
        return await context.request_context.extension_state(Pausing).resume(tool, target, context)
    if must_pause_to_ask(tool, context):
        turn = Turn(tool, target, arguments, call.report, call.ask)
        return await context.request_context.extension_state(Pausing).start(call, turn.run, context)
    turn = Turn(tool, target, arguments, call.report, partial(decide_within_request, tool, context))
    return await run_within_request(call, turn.run, context)
