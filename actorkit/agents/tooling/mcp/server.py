"""Runs an MCP client as a supervised task, and offers the server's tools to agents."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import anyio

from supervisors.utils import check_seconds

from ....actors import Parent
from ....base import needs_extra
from ....core import current_interceptor
from ....journal import current_journal
from ....tools import Guard, Retry, Tool
from ...messages import ToolSpec
from ...run_state import PendingCall
from ..actions import Action, Arguments, ChangingToolset, ListedTool, Listing, check_tool_name
from ..results import ToolResult
from ..schemas import parse_object, with_items

if TYPE_CHECKING:
    import httpx2

    from .connection import Connection
    from .listing import RecordedTools


async def start_mcp_server(
    parent: Parent,
    server: str | Sequence[str],
    *,
    name: str,
    env: Mapping[str, str] | None = None,
    headers: Mapping[str, str] | None = None,
    auth: httpx2.Auth | None = None,
    only: Collection[str] | None = None,
    instructions: bool = True,
    approval: bool | Collection[str] = False,
    guards: Iterable[Guard] = (),
    timeout: float = 60,
    retry: Retry | None = None,
) -> MCPServer:
    """Connect to an MCP server, in a child task that connects again if the server dies or hangs.

    A URL must be that of a server which uses Streamable HTTP. A command is started as a process,
    and is reached through its standard input and output. The client speaks version 2026-07-28 of
    the protocol, and falls back to an earlier version if the server needs that.

    The values of `headers`, the access tokens, and the values of `env` that have at least eight
    characters are masked in errors and in the trace.

    Args:
        parent: The system or actor that supervises the connection.
        server: The server's URL, or its command as a list of strings.
        name: The name of the child. The model sees each tool as `name_tool`.
        env: Environment variables for the command, which inherits only a few, such as `PATH` and
            `HOME`.
        headers: HTTP headers for the URL.
        auth: An OAuth provider from `mcp.client.oauth`, or any other `httpx2.Auth`, for the URL.
            `BrowserAuth` and `BearerAuth` work too. With `auth`, connecting may take five minutes,
            so that a person has time to sign in.
        only: The server's own names of the tools to offer. The default is every tool, including
            those that the server adds later.
        instructions: Whether the server's instructions are added to those of the agent. They come
            last, under a line that names the server.
        approval: True if every call needs approval, or the server's own names of the tools that do.
        guards: The guards of each call.
        timeout: The time limit of each call, in seconds. It includes any wait for the connection.
        retry: Which failed calls are retried, and how often. By default, no call is retried.

    Returns:
        A toolset to list in an agent's `tools`.

    Raises:
        ConnectionError: The server could not be started or reached, or it refused the client.
            `classify` gives "permission" or "rate_limit" for a refusal, and "service" otherwise. If
            a command ends before it answers, the error says so, and names the command's script if
            that file does not exist.
        TimeoutError: The server did not answer within the parent's `startup` time.
        TypeError: `server` is neither a URL nor a list, or `env`, `headers` or `auth` does not suit
            it.
        ValueError: `only` or `approval` names a tool that the server does not have.

    If the call is cancelled while it is connecting, the connection is closed and a command's
    process is ended.
    """
    # The SDK is imported now, because the child's start has a time limit.
    with needs_extra("mcp", "start_mcp_server"):
        from .connection import Connection
        from .endpoint import McpEndpoint
        from .listing import RecordedTools
    check_tool_name(name)
    check_seconds(f"{name}: timeout", timeout)
    endpoint = McpEndpoint(name, server, dict(env or {}), dict(headers or {}), auth)
    if isinstance(only, str) or isinstance(approval, str):
        raise TypeError(f"{name}: only and approval take a list of names")
    connection = Connection(endpoint, timeout)
    call: Tool[..., ToolResult] = Tool(connection.call, None).options(
        guards=guards, timeout=timeout, retry=retry
    )
    toolset = MCPServer(name, connection, call, only, instructions, approval)
    if (interceptor := current_interceptor()) is not None and interceptor.is_a_replay:
        toolset._recorded = RecordedTools(name, interceptor.recorded_tools())
        connection.session.listing = toolset._recorded.listing
        connection.child = await parent.start(anyio.sleep_forever, name=name)
        return toolset
    connection.child = await parent.start(
        connection.serve, name=name, restart="permanent", startup=endpoint.login_seconds
    )
    named = {*(only or ()), *(() if isinstance(approval, bool) else approval)}
    known = [each.own_name for each in connection.listing.tools]
    if unknown := named.difference(known):
        await connection.child.stop()
        raise ValueError(f"{name} has no tool {min(unknown)!r}: it has {known}")
    return toolset


class MCPServer(ChangingToolset):
    """The tools of a server, from `start_mcp_server`. Any number of agents may share them.

    The model gets each tool's schema as the server wrote it, except that an array without `items`
    gets `"items": {}`, which some providers require.

    **Results.** Text and embedded text resources reach the model as text. Structured content
    follows as JSON, unless the text already holds the same data. Images, audio and embedded PDFs
    become `Attachment`s. Other binary data and invalid data are replaced by a line that says what
    was left out. A link to a resource is given as its address, name, type and description, and is
    never fetched. An error becomes a failed call, with the error's text and structured content. If
    a result does not match the tool's output schema, the call fails with a message that says that
    the tool has run.

    **When the tools change.** An agent checks the list of tools before each request to its model,
    so a change can take effect during a run. The next request then cannot use the provider's cache.
    The client reads the list again in these cases:

    - The server has announced a change.
    - The list is older than the lifetime (`ttlMs`) that the server gave it. Without a lifetime, the
      list is kept for five minutes. However, a server of version 2026-07-28 that neither gives a
      lifetime nor announces changes is asked every time.
    - The server has rejected the name or the parameters of a call.
    - The client has connected again.

    The agent waits at most five seconds for the new list, and otherwise uses the old list. If a new
    tool has the same name as another tool of the agent, the new tool is ignored, and a warning is
    logged.

    **Failures.** A restart of a command counts against the supervisor's restart budget. A new
    connection to a URL does not count, and only logs a warning. Anything that the server kept in
    the old process or session is lost.

    An HTTP error has the same kind of failure as in any other tool, and retries, breakers and rate
    limits obey its `Retry-After` header. The kind is "permission" for status 401 or 403, or if
    OAuth refuses the client. It is "rate_limit" for 429, "service" for 500, 502 or 503, and
    "timeout" for 408 or 504.

    **A server that hangs.** After a call has timed out or was cancelled, the client sends a small
    request, and holds back new calls until the answer comes. If the server does not answer, the
    client ends the process or the session, and connects again. The server has ten seconds to
    answer. If `timeout` is shorter, the server has `timeout` seconds, but at least one. Some
    servers cannot answer while they run a tool, so the client also waits until every call that it
    has sent has had its whole `timeout`.

    **Durable agents and replays.** A durable agent records the tools and the instructions of each
    step. After a kill, the steps that had begun see the recorded tools, and new steps see the
    current tools. A tool that you have since removed from `only`, or added to `approval`, is
    restricted at once. In a replay, each step gets the instructions and the tools that the trace
    shows for that step.

    **With `Prefetch`.** The list of a server that you give to `Prefetch` changes only between runs,
    after an announcement or a new connection. The server's instructions are not shown, and a
    durable run does not record its list. If a tool's description or schema changed within one
    recording, a replay uses the last version, and reports the earlier requests as different.

    **Limits.** A message from a command's process is read whole before these limits apply.

    - The list of tools may have 100 pages, 10,000 tools and 10 million characters. Beyond that, the
      connection fails, or the old list is kept.
    - The instructions are cut at 10,000 characters, and the text of a result at 5 million
      characters. The agent's `ContextPolicy` usually shows much less.
    - The attachments of a result are dropped if there are more than 100, or more than 20 MB
      together.
    - A call fails if one message over HTTP has more than 64 MB.
    """

    _recorded: RecordedTools | None = None

    def __init__(
        self,
        name: str,
        connection: Connection,
        call: Tool[..., ToolResult],
        only: Collection[str] | None,
        shows_instructions: bool,
        approval: bool | Collection[str],
    ) -> None:
        self._name, self._connection, self._call = name, connection, call
        self._only, self._shows_instructions, self._approval = only, shows_instructions, approval

    async def stop(self) -> None:
        """Close the connection. If the server was started from a command, end its process too.

        If this call is cancelled, the connection still stops.
        """
        await self._connection.child.stop()

    async def _refresh(self) -> None:
        await self._connection.refresh()

    def _listing(self) -> Listing:
        listing = self._connection.listing
        tools = tuple(filter(self._is_offered, listing.tools))
        return Listing(tools, listing.instructions if tools and self._shows_instructions else "")

    def _traced(self, listing: Listing, is_new: bool) -> Listing:
        from .listing import traced_listing

        return traced_listing(self._name, listing, is_new, self._recorded)

    def _actions_for(self, listing: Listing) -> Iterable[Action]:
        return map(self._action, filter(self._is_offered, listing.tools))

    def _is_offered(self, listed: ListedTool) -> bool:
        return self._only is None or listed.own_name in self._only

    def _action(self, listed: ListedTool) -> Action:
        async def perform(call: PendingCall, arguments: Arguments) -> ToolResult:
            return await self._tool_for(listed)(self._name, listed.own_name, arguments)

        schema = json.loads(listed.schema)
        if not self._repeats_old_requests():
            schema = with_items(schema)
        spec = ToolSpec(listed.name, listed.description, schema)
        approval = self._approval
        needs_approval = approval if isinstance(approval, bool) else listed.own_name in approval
        return Action(spec, parse_object, perform, "tool", _always_ask if needs_approval else None)

    def _repeats_old_requests(self) -> bool:
        """Whether this is a replay or a turn of the first release, whose schemas must stay."""
        journal = current_journal()
        return self._recorded is not None or (journal is not None and journal.has_format_1_steps)

    def _tool_for(self, listed: ListedTool) -> Tool[..., ToolResult]:
        # The server may have withdrawn a hint since the model was shown the tool.
        current = (it for it in self._connection.listing.tools if it.own_name == listed.own_name)
        versions = listed, *current
        tool = self._call.options(
            writes=not all(each.is_read_only for each in versions),
            on_unknown="retry" if all(each.may_repeat for each in versions) else "fail",
        )
        tool.__name__ = listed.name
        return tool


async def _always_ask(arguments: Arguments) -> Arguments:
    return arguments
