from __future__ import annotations

from typing import Generic, Literal, NamedTuple, TypeVar

import attrs

from ..base import stored_as
from .messages import Usage

T_co = TypeVar("T_co", covariant=True)

MAX_PROMPT_LENGTH = 2000

StopReason = Literal["answered", "steps", "tokens", "time", "stuck", "length", "refused", "handoff"]


@stored_as("Result")
@attrs.frozen
class Result(Generic[T_co]):
    """How a run ended. `usage`, `steps` and `seconds` include the work of its team.

    `text` is the output as text, and `agent` the path of the one that gave it. After a handoff,
    `handoff` names the peer that is to go on. `run` is its id in the trace, if there is one.
    `prompt` is the start of what was asked.
    """

    output: T_co
    text: str = attrs.field(repr=False)
    stop_reason: StopReason
    usage: Usage
    steps: int
    seconds: float
    agent: str
    handoff: str | None = None
    run: str | None = attrs.field(default=None, eq=False)
    session: str | None = attrs.field(default=None, eq=False)
    prompt: str = attrs.field(default="", eq=False, repr=False)


class Ending(NamedTuple):
    text: str
    output: tuple[object] | None = None
    reason: StopReason = "answered"
    handoff: str | None = None
