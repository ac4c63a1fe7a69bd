"""The records that make up a transcript."""

from __future__ import annotations

from typing import Literal

import attrs

from ...codec import Json
from .requests import ShownAttachment, ShownMessage, Text, WholeRequest


@attrs.define(kw_only=True)
class Totals:
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cost: float | None = 0.0
    """In US dollars, or None if the price of any call is unknown."""


@attrs.define(kw_only=True)
class CallEntry:
    """A tool call that a model asked for, whether or not it ran."""

    name: str
    arguments: Text
    status: str = "not recorded"
    """The status of the result, "refused", "denied", "waiting for approval", or an outcome."""
    result: Text | None = None
    attachments: list[ShownAttachment] = attrs.Factory(list)
    duration: float | None = None
    span: str | None = None
    page: str | None = None
    """The `after` of the timeline's page that has the span."""
    workers: list[ConversationEntry] = attrs.Factory(list)


@attrs.define(kw_only=True)
class StepEntry:
    """One call of a model, with the messages that are new in its request."""

    kind: Literal["step"] = "step"
    span: str
    model: str
    outcome: str
    duration: float | None
    error: str | None
    finish: str | None
    totals: Totals
    instructions: Text | None = None
    """None if they are the same as in the previous step. Empty if they have been removed."""
    earlier: WholeRequest | None = None
    """In the first step, the messages that came before the prompt."""
    messages: list[ShownMessage] = attrs.Factory(list)
    thinking: Text | None = None
    text: Text | None = None
    calls: list[CallEntry] = attrs.Factory(list)
    lost: list[str] = attrs.Factory(list)
    """A sentence for each part that the trace has not kept."""


@attrs.frozen(kw_only=True)
class NoticeEntry:
    """An event of the agent, such as a summary of its context."""

    kind: Literal["notice"] = "notice"
    span: str
    name: str
    outcome: str
    text: str | None


@attrs.define(kw_only=True)
class ConversationEntry:
    """A turn or a tool call in which a model was called, directly or by another actor."""

    kind: Literal["conversation"] = "conversation"
    span: str
    path: str
    name: str
    outcome: str
    duration: float | None
    error: str | None
    resumed: int
    """How often the turn was cut off and ran again."""
    totals: Totals
    """These include the nested conversations."""
    entries: list[StepEntry | NoticeEntry | ConversationEntry]
    input: Json = None
    """The arguments of a turn that has called no model itself."""
    output: Json = None
    """The result, unless it only repeats the last reply."""
    stop_reason: str | None = None
