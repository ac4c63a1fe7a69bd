"""The result of a run, and the reasons why a run stops."""

from __future__ import annotations

from typing import Generic, Literal, NamedTuple, TypeVar

import attrs

from ..base import stored_as
from .usage import Usage

T_co = TypeVar("T_co", covariant=True)

MAX_PROMPT_LENGTH = 2000

StopReason = Literal[
    "answered", "steps", "tokens", "cost", "time", "stuck", "length", "refused", "handoff"
]


@stored_as("Result")
@attrs.frozen
class Result(Generic[T_co]):
    """How a run ended. `usage`, `steps` and `seconds` include workers and team members.

    Attributes:
        output: The answer, as text or as the agent's output type.
        text: The output as text.
        stop_reason: Why the run ended. The values are listed below.
        usage: The tokens, requests and dollars that the run used.
        steps: How many replies the models gave.
        seconds: The time that counted against the budget.
        agent: The path of the agent that gave the output.
        handoff: After a handoff, the name of the team member that should continue.
        run: The id of the run in the trace, or None if there is no trace.
        session: The session of the run, if it has one.
        prompt: The first 2,000 characters of the prompt.

    The values of `stop_reason` are:

    - `answered`: The model gave its answer.
    - `steps`, `tokens`, `cost` or `time`: That limit of the `Budget` was reached. The output is the
      final answer, or else the last text that the model wrote.
    - `stuck`: The same failure came back after two recoveries. See `ContextPolicy`.
    - `length`: The reply reached the model's `max_tokens`.
    - `refused`: A content filter stopped the reply, or middleware raised `Refusal`.
    - `handoff`: The agent passed the conversation to another member of its team.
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
    # A typed answer is wrapped in a tuple, because None may be a valid answer.
    output: tuple[object] | None = None
    reason: StopReason = "answered"
    handoff: str | None = None
