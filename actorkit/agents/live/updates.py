"""The records that describe a conversation in progress."""

from __future__ import annotations

from typing import Any

import attrs

from ...base import stored_as
from ...codec import Json
from ...values import LABEL_FIELD, Immutable
from ..messages import Delta, Message, Thinking
from ..result import Result


@stored_as("Approval")
@attrs.frozen
class Approval:
    """A tool call that is waiting for approval. Answer it with `decide`.

    Attributes:
        id: Identifies this call of this tool with these arguments.
        agent: The path of the agent that is waiting, which may be a worker.
        tool: The name of the tool.
        arguments: The values with which the tool will run, as JSON text.
        call_id: The id of the `ToolCall`. The wait is over when a `ToolStarted` or a `Message` has
            this `call_id`. For a worker's call, that update is inside a `WorkerUpdate` with the
            same `agent`.
    """

    id: str
    agent: str
    tool: str
    arguments: str
    call_id: str = attrs.field(default="", kw_only=True, eq=False, **LABEL_FIELD)


@stored_as("ToolStarted")
@attrs.frozen
class ToolStarted(Immutable):
    """A tool has begun to run. Its result follows as a `Message` with the same `call_id`.

    Attributes:
        call_id: The id of the `ToolCall`.
        tool: The name of the tool.
        arguments: The arguments, as JSON text.
    """

    call_id: str
    tool: str
    arguments: str


@stored_as("ToolProgress")
@attrs.frozen
class ToolProgress:
    """A running tool has called `report_progress`.

    Attributes:
        call_id: The id of the `ToolCall`.
        tool: The name of the tool.
        value: What the tool reported, as text or as JSON values.
    """

    call_id: str
    tool: str
    value: Json


OwnUpdate = Delta | Thinking | Message | ToolStarted | ToolProgress | Result[Any]


@stored_as("WorkerUpdate")
@attrs.frozen
class WorkerUpdate:
    """An update from a worker or a team's member. It does not change the transcript's messages.

    Attributes:
        agent: The path of the worker.
        update: A `Delta`, `Thinking`, `Message`, `ToolStarted`, `ToolProgress` or `Result`.
    """

    agent: str
    update: OwnUpdate


Update = OwnUpdate | Approval | WorkerUpdate


@stored_as("Transcript")
@attrs.frozen
class Transcript:
    """What a chat window shows of one conversation.

    Attributes:
        messages: The latest messages, oldest first, including those of the run in progress. They
            are never masked or summarised, and actorkit's own notes to the model are left out. They
            include tool calls and their results, which a chat window may hide. Each message has an
            `id` and a `time`.
        partial: The text so far of the reply that the model is writing.
        queued: The texts that are waiting to enter the conversation, in order: those from `steer`,
            and then the prompts.
        approvals: The calls that are waiting for approval, including those of workers.
        running: Whether a run is in progress.
        error: The error with which the last run failed, or None. It is meant for developers, so
            show your users a text of your own. It stays until the next run begins, also across a
            restart.
        failed_prompt: The prompt of that run, for trying again, or None.

    If the model fails before its first reply, the prompt leaves the conversation, and only
    `failed_prompt` has it. If another prompt is already waiting, the failed prompt stays in
    `messages` with `status="error"` instead, and the model does not see it.

    A result that was too large for the model is shown as the model got it. Only the newest 40 MB of
    attachments have their content. An agent that is not durable drops the content of an attachment
    once the attachment is masked.

    A durable agent keeps a message that has left the model's context for `Retention(history=...)`,
    which is 30 days by default. Any other agent keeps the last 10,000 such messages, or 20 MB.
    """

    messages: list[Message] = attrs.Factory(list)
    partial: str = ""
    queued: list[str] = attrs.Factory(list)
    approvals: list[Approval] = attrs.Factory(list)
    running: bool = False
    error: str | None = None
    failed_prompt: str | None = None
