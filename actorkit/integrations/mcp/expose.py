"""What the application chooses: which tools exist, and where each call goes."""

from __future__ import annotations

import inspect
import re
from collections.abc import Awaitable, Callable
from typing import Any, Literal, get_args

import attrs
from mcp.server.mcpserver import Context
from mcp.types import ToolAnnotations

from actorkit import Ref
from actorkit.agents import Agent, CallSchema, Team

Approvals = Literal["deny", "ask", "wait"]
# The parameters are the types of the application's lifespan value and of the transport's request.
RequestContext = Context[Any, Any]

_TOOL_NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")


@attrs.frozen
class Target:
    """The actor, the session and the deps of one call.

    Args:
        ref: The actor, which may be a member of a family.
        session: The session of the message. Calls to an agent that have the same `ref` and
            `session` share a conversation. By default, each call has a conversation of its own,
            which is reset when the call ends. A session that is set with `ref.options` is not
            enough to share a conversation.
        deps: The `deps` of an agent's run. A handler or a query takes none.

    Raises:
        TypeError: `ref` is not a `Ref`, or `session` is not text.
        ValueError: `session` is empty.
    """

    ref: Ref[Any]
    session: str | None = attrs.field(default=None, kw_only=True)
    deps: object = attrs.field(default=None, kw_only=True, repr=False)

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.ref, Ref):
            raise TypeError(f"a call goes to a Ref, such as family[user], not {self.ref!r:.100}")
        if not isinstance(self.session, str | None):
            raise TypeError(f"a session is text or None, not {self.session!r:.100}")
        if self.session == "":  # It would select the conversation of all messages without one.
            raise ValueError("a session is not empty: give None for a conversation of its own")


Destination = Ref[Any] | Target
Chooser = Callable[[RequestContext], Destination | Awaitable[Destination]]


class Expose:
    """One tool of an MCP server: an agent, a team, or one handler or query of an actor.

    The tool of an agent or a team takes a `prompt`, and returns the output of the run. It calls
    `run_stream`, which calls your own `run` if you have overridden it. The tool of a handler or a
    query takes the method's parameters, and returns its return value. A handler that is an async
    generator returns the list of all its chunks.

    Args:
        source: The class of an agent or of a team, or a `@handler` or `@query` such as `Stock.add`.
        to: Where the calls go. It is a `Ref`, a `Target`, or a function that takes the SDK's
            `Context` and returns either. The function may be async. To refuse a call, it raises
            the SDK's `ToolError`.
        name: The tool's name. The default is the method's name, or the class's name in snake case.
        description: The tool's description. The default is the method's or the class's docstring.
            An agent's `instructions` are never shown.
        annotations: Hints for the client. By default, a query is marked as read-only.
        approvals: What happens when an agent's tool call needs approval. "deny" denies the call.
            "ask" asks the client's user in an elicitation form, where only a yes approves. It
            denies the call if the client does not support forms. "wait" waits for the application
            to call `decide`, for example after `request_approval` has notified a manager. If an
            exposed handler runs an agent, this option does not apply, and the application must
            decide within the call's `timeout`.
        approval_timeout: How many seconds "ask" and "wait" wait for each decision. Then the tool
            call is denied.
        timeout: After how many seconds a call is interrupted, or None for no limit. This includes
            the time in the mailbox.

    Attributes:
        schema: The `CallSchema` of `source`. Each argument is an attribute too.

    Raises:
        TypeError: `source` or `to` is of the wrong kind, or a parameter has no form in JSON.
        ValueError: Another argument is invalid.

    **Results.** A result is sent as text, in JSON unless it is a string. If the result has a type
    other than `str` or `None`, the tool also has an output schema and returns structured content.
    That includes the typed output of an agent such as `Agent[Verdict]`. A value that is not an
    object is wrapped as `{"result": value}`. An attrs class with a private field or an alias is
    sent only as text.

    **Errors.** A failure is a result with `is_error` set. The client is told:

    - For invalid arguments, which argument is wrong and why.
    - For an error that the handler declares in `raises`, the error's type and message.
    - For a `ToolError` from the function `to`, the error's message.
    - For a run whose `stop_reason` is not "answered", the reason, and the last text or the refusal.
    - For a turn that is interrupted on the server or reaches the `timeout`, that the call was
      interrupted and may have taken effect.
    - For a message that the mailbox rejects, that the server is busy.
    - For a result that does not fit its annotation, that the tool has run but its result does not
      fit. The details go to the logger `actorkit.mcp`.
    - For any other failure, such as one of the actor, the model or the store, only that the call
      failed and may have taken effect. The details go to the same logger.

    **Cancellation.** When a client cancels a call, the call's turn is interrupted, or its message
    is removed from the mailbox. No other turn is affected. Unlike a cancelled `ask`, this also
    applies to a durable actor. It does not follow a message that a durable handler has forwarded or
    sent to another actor. Cancellation across the nodes of a cluster has not been tested.

    A call is cancelled in the same way when the server shuts down, or when a client of protocol
    version 2026-07-28 loses its HTTP connection. If an older client loses its connection, the call
    continues until it ends or reaches its `timeout`.

    **Asking for approval.** In version 2026-07-28 of the protocol, the server asks by ending the
    request, and the client sends the answer in a new request. The run is paused in between.

    - If the client does not return within `approval_timeout`, the run is interrupted, because
      nobody is waiting for its result.
    - The new request must reach the same process, and the function `to` must return the same ref
      and session for it.
    - The SDK refuses an answer after ten minutes, unless you set `request_state_security`. Its
      client gives up after ten rounds of questions in one call, unless it sets
      `input_required_max_rounds`.
    """

    def __init__(
        self,
        source: Callable[..., object],
        to: Destination | Chooser,
        *,
        name: str | None = None,
        description: str | None = None,
        annotations: ToolAnnotations | None = None,
        approvals: Approvals = "deny",
        approval_timeout: float = 300,
        timeout: float | None = 3600,
    ) -> None:
        if _is_run_of_agent(source):
            raise TypeError(
                "expose the agent's class instead of its run, as in Expose(Support, ref)."
                " Otherwise a client could choose its own deps and budget"
            )
        self.source, self.to, self.schema = source, to, CallSchema(source)
        self.name = self.schema.spec.name if name is None else name
        self.description = self.schema.spec.description if description is None else description
        is_query = self.schema.kind == "query"
        self.annotations = annotations or (
            ToolAnnotations(read_only_hint=True) if is_query else None
        )
        self.approvals, self.approval_timeout, self.timeout = approvals, approval_timeout, timeout
        _check(self)


def _check(tool: Expose) -> None:
    if not (isinstance(tool.name, str) and _TOOL_NAME.fullmatch(tool.name)):
        raise ValueError(
            f"a tool's name has 1 to 128 letters, digits, _, - and ., not {tool.name!r}"
        )
    if isinstance(tool.to, type) or not (isinstance(tool.to, Ref | Target) or callable(tool.to)):
        raise TypeError(
            f"{tool.name}: `to` is a Ref, a Target or a function, not {tool.to!r:.100}."
            " For a family, write a function that returns the member for a request"
        )
    if tool.approvals not in get_args(Approvals):
        raise ValueError(f"{tool.name}: approvals is one of {get_args(Approvals)}")
    if tool.approvals != "deny" and tool.schema.kind != "agent":
        raise ValueError(f"{tool.name}: only an agent or a team has approvals")
    for seconds in (tool.approval_timeout, *([] if tool.timeout is None else [tool.timeout])):
        if not (isinstance(seconds, int | float) and seconds > 0):
            raise ValueError(f"{tool.name}: a timeout is a positive number, not {seconds!r}")
    if isinstance(tool.to, Target):
        _checked_target(tool, tool.to)


def _is_run_of_agent(source: object) -> bool:
    classes: list[type] = [Agent, Team]
    for cls in classes:  # The list grows during this loop.
        if source is vars(cls).get("run") or source is vars(cls).get("run_stream"):
            return True
        classes += cls.__subclasses__()
    return False


async def choose_target(tool: Expose, context: RequestContext) -> Target:
    chosen = tool.to(context) if callable(tool.to) else tool.to
    return _checked_target(tool, await chosen if inspect.isawaitable(chosen) else chosen)


def _checked_target(tool: Expose, chosen: Destination) -> Target:
    target = chosen if isinstance(chosen, Target) else Target(chosen)
    if target.deps is not None and tool.schema.kind != "agent":
        raise TypeError(f"{tool.name}: only an agent or a team takes deps")
    return target
