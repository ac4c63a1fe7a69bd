"""Answers a question about a text that is too long for one context window."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import attrs

from supervisors.utils import check_count

from ...actors import Parent
from ..agent import Agent
from ..budget import Budget, BudgetMeter, BudgetShare
from ..decisions import Decisions
from ..messages import start_of, without_surrogates
from ..participant import Participant, check_task
from ..result import Result, StopReason
from .members import Factory, new_member, run_member, temporary_member, temporary_name

_STEPS_PER_PIECE = 5
_COPIED_OPTIONS = ("model", "instructions", "tools", "budget", "context", "summariser")
_READ_PROMPT = (
    "Question: {question}\n\nNotes on the earlier parts:\n{notes}\n\n"
    "Part {number} of {count}:\n{piece}\n\n"
    "Rewrite the notes with all that bears on the question. The next reader sees only your notes."
)
_ANSWER_PROMPT = (
    "Notes on {read} of a text's {count} parts:\n{notes}\n\nAnswer from them: {question}"
)


async def chain(
    parent: Parent,
    factory: Factory,
    text: str,
    question: str,
    *,
    piece_tokens: int | None = None,
    budget: Budget | None = None,
) -> Result[Any]:
    """Answer a question about a long text, by having one agent after another read a piece of it.

    Each reader is a new agent, which gets one piece and the notes so far, and rewrites the notes. A
    final agent answers from the last notes.

    Args:
        parent: The system or actor that supervises the agents.
        factory: An agent class, or a function that returns an agent.
        text: The text to read.
        question: The question to answer.
        piece_tokens: The size of a piece. The default is a third of the model's window.
        budget: The limits of the whole chain. The default allows five steps for each agent. The
            chain has its own budget even if it runs inside an agent's tool.

    Returns:
        The final agent's result, with the totals of the whole chain. If the budget ends before the
        text does, or if a reader refuses, the answer covers the pieces that were read, and
        `stop_reason` says why.

    Raises:
        TypeError: Neither the agents nor `parent` have a model.
        ModelError: The model failed, even after its retries and its fallback.
        ValueError: `question`, `piece_tokens` or `budget` is invalid.

    If the call is cancelled, the working agent is stopped, and the notes are not returned.
    """
    check_task(question, budget or Budget())
    model = new_member(factory).model or (parent.model if isinstance(parent, Participant) else None)
    if model is None:
        raise TypeError("chain needs agents with a model: write partial(Reader, model=...)")
    size = model.window // 3 if piece_tokens is None else piece_tokens
    check_count("chain: piece_tokens", size)
    size = Decisions("chain", question).decide("size of a piece", size)
    pieces = list(_split(without_surrogates(text), size))
    meter = BudgetMeter(budget or Budget(steps=_STEPS_PER_PIECE * (len(pieces) + 1)))
    notes, read = "(none)", 0
    cut_short: StopReason | None = None

    def reader() -> Participant[Any]:
        # A reader writes its notes as text, whatever the output type of the final answer is.
        if isinstance(agent := new_member(factory), Agent) and agent._actorkit_output is not str:
            options = {option: getattr(agent, option) for option in _COPIED_OPTIONS}
            return Agent(**options, middleware=agent._actorkit_middleware())
        return agent

    async def run_reader(make: Factory, prompt: str, share: Budget) -> Result[object]:
        name = temporary_name(parent, make, "reader")
        async with temporary_member(parent, make, name, prefix="reader") as ref:
            result = await run_member(ref, prompt, share)
        meter.add_run(result)
        meter.update_step_limit(True)
        return result

    for piece in pieces:
        share = meter.share(final_input=len(notes) // 2)
        share = Decisions("chain step", read).decide("share of the budget", share, BudgetShare)
        if not isinstance(share, Budget):
            cut_short = share
            break
        prompt = _READ_PROMPT.format(
            question=question, notes=notes, number=read + 1, count=len(pieces), piece=piece
        )
        result = await run_reader(reader, prompt, share)
        if not result.text.strip() or result.stop_reason in ("length", "refused", "stuck"):
            cut_short = result.stop_reason
            break
        notes, read = result.text, read + 1
    if not isinstance(share := meter.share(), Budget):
        limits = budget or Budget()
        share = Budget(steps=1, tokens=limits.tokens, cost=limits.cost)
    prompt = _ANSWER_PROMPT.format(read=read, count=len(pieces), notes=notes, question=question)
    result = await run_reader(factory, prompt, share)
    return attrs.evolve(
        result,
        stop_reason=cut_short or result.stop_reason,
        usage=meter.usage,
        steps=meter.steps,
        seconds=meter.seconds,
    )


def _split(text: str, tokens: int) -> Iterator[str]:
    """Yield pieces that end at a paragraph, line or word break, if one is in their second half."""
    start = 0
    while start < len(text):
        piece = start_of(text[start : start + 4 * tokens], tokens)
        if start + len(piece) < len(text):
            ends = (piece.rfind(gap) + len(gap) for gap in ("\n\n", "\n", "。", " "))
            piece = piece[: next((end for end in ends if end > max(len(piece) // 2, 2)), None)]
        yield piece
        start += len(piece)
