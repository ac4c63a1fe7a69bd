"""The options of an agent that its runs and its tools read. `Agent` adds the handlers."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import Any

from anyio.lowlevel import cancel_shielded_checkpoint

from ..base import run_in_slices
from .context import Context, ContextPolicy
from .conversation import Conversation
from .messages import Message
from .middleware import Middleware
from .middleware_option import middleware_in
from .models.model import Model
from .participant import Participant

Instructions = str | Callable[..., str | Awaitable[str]]


class BaseAgent(Participant[Conversation]):
    instructions: Instructions = ""
    tools: Sequence[object] = ()
    examples: Sequence[Message] = ()
    context: ContextPolicy = ContextPolicy()
    summariser: Model | None = None
    memory: Sequence[object] = ()
    middleware: Sequence[Middleware] = ()

    _actorkit_output: Any = str
    _actorkit_last_context: Context | None = None

    def allowed_tools(self) -> Collection[str] | None:
        """Override this method to restrict the tools that the model may call in the next step.

        The model is told which tools are allowed, and other calls are refused. The list of tools in
        the request stays the same, so that the provider's cache remains valid.

        Returns:
            The names of the allowed tools, or None to allow every tool.
        """
        return None

    def _actorkit_middleware(self) -> Sequence[Middleware]:
        # In an older subclass, the name may be a slot or a property that has no value yet.
        return middleware_in(getattr(self, "middleware", ()), type(self))

    async def _actorkit_context(self) -> Context:
        """Return the working copy of the conversation. The last one is used again if it can be."""
        context = self._actorkit_last_context
        if context is None or not context.resume(self.scratchpad):
            # An interruption waits for this, because an interrupted run still keeps its prompt.
            context = await run_in_slices(Context.load(self.scratchpad), cancel_shielded_checkpoint)
            self._actorkit_last_context = context
        return context

    def _actorkit_conversation(self) -> Conversation:
        return self.scratchpad
