"""The state of a run and of a tool call, which the loop shares with tools and with middleware."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from hashlib import blake2b

import anyio

from ..core import logger
from ..waitgraph import current_wait_node
from .attachments import Attachment
from .base_agent import BaseAgent
from .budget import Budget, BudgetMeter, BudgetShare
from .context import Context
from .current import display_name, emit_event, own_turn_loop
from .decisions import Decisions
from .errors import ToolError
from .live.feed import feed_of
from .live.updates import Update
from .messages import Delta, Message, ToolCall, labelled
from .middleware import hooks_of
from .models.model import Model
from .result import Ending, StopReason


class AgentRun:
    def __init__(
        self,
        agent: BaseAgent,
        model: Model,
        budget: Budget,
        context: Context,
        record: Callable[[Message], None] | None,
    ) -> None:
        self.agent, self.model, self.policy = agent, model, agent.context
        self.meter, self.turn_loop = BudgetMeter(budget), own_turn_loop(agent)
        self.feed = None if self.turn_loop is None else feed_of(agent)
        loop = current_wait_node().loop
        self.clock, self._now = loop.time, loop.now
        self.context = context
        context.on_message, context.window = self._on_message, model.window
        self.decisions: Decisions
        """The choices of the step in progress, or of the run before its first step."""
        self.attachments: Sequence[Attachment] = ()
        self.seconds_for_tools = 0.0
        self.worker_answers: dict[str, dict[str, Ending | None]] = {}
        """The answers by worker name and then by call id. None stands for a failed call."""
        self.middleware = agent._actorkit_middleware()
        self.tool_hooks = hooks_of(self.middleware, "wrap_tool")
        self.unsent_steering: list[int] = []
        """The ids of the messages from `steer` that no request has carried to the model yet."""
        self.ending: Ending | None = None
        self.stop_reason: StopReason | None = None
        """If this is set, the next step is the last."""
        self.allowed: Collection[str] | None = None
        """The tools that the model was last told it may call. None means all."""
        self._record = record or (None if self.feed is None else self.feed.archive.add_to_history)
        self._full_result: Message | None = None
        self._timer_start = 0.0
        self._progress = blake2b(digest_size=16)

    def progress_digest(self) -> str:
        """Return a digest of the prompt, the replies so far, and which calls succeeded."""
        return self._progress.hexdigest()

    def add_progress(self, text: str) -> None:
        self._progress.update(text.encode())

    def end_with(self, ending: Ending) -> None:
        """End the run after this step. If several calls in one reply do this, the first wins."""
        if self.ending is not None:
            raise ToolError("Ignored: an earlier call in this reply has ended your turn.")
        self.ending = ending

    def warn(self, name: str, text: str) -> None:
        logger.warning("%s: %r", display_name(self.agent), text)
        emit_event(self.agent, name, "failed", text)

    def time_limit(self) -> anyio.CancelScope:
        """Return a deadline for model calls, and start the timer that `count_time` reads."""
        self._timer_start = began = self.clock()
        return anyio.CancelScope(deadline=began + self.meter.seconds_left())

    def count_time(self) -> None:
        self.meter.add_time(self.clock() - self._timer_start)

    def report_budget(self) -> None:
        """Show the trace what has been spent, if the agent has a turn of its own."""
        if self.turn_loop is not None:
            self.meter.annotate_trace()

    def read_clock(self, name: str) -> None:
        """Set the time of the next messages. A run that is resumed gets the same time again."""
        now = round(self._now(), 3)
        self.context.time = self.decisions.decide(name, now) if self.decisions.is_durable else now

    def publish(self, update: Update) -> None:
        """Give an update to the followers. The reader of `run_stream` does not get it."""
        if self.feed is not None:
            self.feed.publish(update)

    async def send_delta(self, delta: Delta) -> None:
        self.publish(delta)
        if self.agent._actorkit_subscribers is not None:
            await self.agent._actorkit_subscribers.send_delta(delta)

    def add_result(self, result: Message, full_result: Message | None) -> None:
        """Add a tool's result. If the model sees only its start, the history gets `full_result`."""
        self._full_result = full_result
        self.context.add(result)

    def _on_message(self, message: Message) -> None:
        if self._record is not None:
            full, self._full_result = self._full_result, None
            self._record(message if full is None else labelled(full, message.id, message.time))
        if message.status != "note":
            self.publish(message)
        if self.agent._actorkit_subscribers is not None and message.role != "user":
            self.agent._actorkit_subscribers.push(message)


class PendingCall:
    """What an action knows of the call that it performs."""

    def __init__(self, run: AgentRun, tool_call: ToolCall, token_limit: float, number: int) -> None:
        self.run, self.tool_call = run, tool_call
        self.token_limit = int(min(token_limit, 1e9))
        """How many tokens of the result the model sees."""
        self.seconds = 0.0
        self.share: BudgetShare = "steps"
        """For the call of a worker, the budget that the worker may spend."""
        self.decisions = Decisions("agent call", run.progress_digest(), number)
        self.is_awaiting_approval = False
        self.is_waiting = False
        """Whether the call has got past whatever an earlier run of the turn has recorded."""
