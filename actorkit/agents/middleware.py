"""`Middleware`, the seam through which a run is extended."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial
from typing import Any, Literal, TypeVar

from .messages import Reply, Request, ToolCall
from .result import Result

T = TypeVar("T")
R = TypeVar("R")

Hook = Callable[[Any, Any, Callable[[Any], Awaitable[Any]]], Awaitable[Any]]


class Middleware:
    """Code that runs around an agent's runs, model calls or tool calls. Override any of the three.

    List instances in the agent's `middleware`. The first is outermost. Each method may change what
    it passes to `call_next`, change what it returns, call `call_next` several times or not at all,
    or raise `Refusal`. One instance serves all runs, so keep a run's data in local variables or in
    the deps.

    A durable run that is resumed calls the methods again, so make any effect a `@tool`. The run
    keeps the prompt and the replies that it has already acted on, and a tool call that has begun is
    not refused or changed. So if the methods behave differently the second time, the new behaviour
    applies from the first new step or call.

    An error other than `Refusal` in `wrap_tool` is logged and becomes the call's result. Such an
    error in the other two methods crashes the agent. Middleware does not apply to the agent's
    workers, or to the model calls that write summaries.
    """

    def __init_subclass__(cls, **options: object) -> None:
        # A misspelt method would never be called, and its check would silently be off.
        for name in vars(cls):
            if name.startswith("wrap_") and not hasattr(Middleware, name):
                known = "wrap_run, wrap_model and wrap_tool"
                raise TypeError(f"{cls.__name__}.{name} would never be called. There are {known}")
        super().__init_subclass__(**options)

    async def wrap_run(
        self, agent: Any, prompt: str, call_next: Callable[[str], Awaitable[Result[Any]]]
    ) -> Result[Any]:
        """Run around a whole run.

        A changed prompt enters the conversation, but a changed `Result` does not. When `call_next`
        returns, followers already have the answer as a `Message`, so check and redact answers in
        `wrap_model`. A refusal after that point replaces only the last reply, and `Agent.history`
        keeps the refused text. This method does not see text from `steer`.

        Args:
            agent: The agent.
            prompt: The user's message. It enters the conversation only when `call_next` is called.
            call_next: Takes a prompt, lets the agent work on it, and returns the `Result`.

        Returns:
            The result of the run.

        Raises:
            Refusal: The run ends with `stop_reason="refused"` and the error's text.

        If the run is interrupted, this method is cancelled.
        """
        return await call_next(prompt)

    async def wrap_model(
        self, agent: Any, request: Request, call_next: Callable[[Request], Awaitable[Reply]]
    ) -> Reply:
        """Run around each step's call of the model, including its retries and its fallback.

        The method sees each reply before the reply becomes a `Message`, but after its deltas have
        been streamed. If the method refuses a request, any new text from `steer` in that request is
        removed from the conversation.

        Args:
            agent: The agent.
            request: What the model will be sent. Change it with `attrs.evolve`. A change affects
                only this request, and not the conversation.
            call_next: Takes a request, and returns the model's `Reply`.

        Returns:
            The reply that the agent acts on, and adds to the conversation.

        Raises:
            Refusal: The run ends with `stop_reason="refused"` and the error's text.

        If the run is interrupted, this method is cancelled. The text of a reply that is cut off
        before this method has seen it is dropped.
        """
        return await call_next(request)

    async def wrap_tool(
        self, agent: Any, call: ToolCall, call_next: Callable[[ToolCall], Awaitable[str]]
    ) -> object:
        """Run around each valid tool call, including its wait for approval.

        Nobody is asked to approve a call that this method refuses. The method sees the model's
        arguments after they have been repaired, but not arguments that an approver has edited. It
        does not see `final_answer`.

        Args:
            agent: The agent.
            call: The tool's name, and its arguments as JSON text.
            call_next: Takes a call, and returns the tool's result as text. It raises whatever the
                tool raises. Several calls of it run one after another.

        Returns:
            The result for the model. It may be anything that a tool may return, except None. Other
            text than the tool's keeps the tool's attachments.

        Raises:
            Refusal: The model gets the error's text as the call's result, and the run continues.
                The tool's attachments are dropped.

        If the run is interrupted, this method is cancelled, and the call's result says so.
        """
        return await call_next(call)

    async def _wrap_step(
        self, agent: Any, step: int, call_next: Callable[[int], Awaitable[R]]
    ) -> R:
        """Run around a whole step. Built-in middleware uses this to edit the conversation."""
        return await call_next(step)


def hooks_of(
    middleware: Iterable[Middleware],
    name: Literal["wrap_run", "wrap_model", "wrap_tool", "_wrap_step"],
) -> list[Hook]:
    """Return the methods with this name that have been overridden."""
    default = getattr(Middleware, name)
    return [getattr(each, name) for each in middleware if getattr(type(each), name) is not default]


def chained(
    hooks: Sequence[Hook], agent: object, innermost: Callable[[T], Awaitable[R]]
) -> Callable[[T], Awaitable[R]]:
    call = innermost
    for hook in reversed(hooks):
        call = partial(_call_hook, hook, agent, call)
    return call


def _call_hook(
    hook: Hook, agent: object, call_next: Callable[[T], Awaitable[R]], value: T
) -> Awaitable[R]:
    return hook(agent, value, call_next)


def checked(value: object, kind: type[T], hook: str) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"a middleware's {hook} must pass on a {kind.__name__}, not {value!r:.100}")
    return value


def checked_tool_result(value: object) -> object:
    if inspect.iscoroutine(value):
        value.close()
    elif value is not None:
        return value
    raise TypeError("a middleware's wrap_tool gave no result: write `return await call_next(call)`")
