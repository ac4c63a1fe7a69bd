"""An input that is too long for one window, read by one worker after another."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import attrs

from supervisors.utils import check_count

from ...actors import Parent
from ..agent import Agent
from ..budget import Budget, Meter, Share
from ..decisions import Decisions
from ..messages import sendable, start_of
from ..participant import Participant, check_task
from ..result import Result, StopReason
from .members import Factory, consult, for_one_task, name_for_one_task, sample

_STEPS_FOR_EACH_PIECE = 5
_OPTIONS = ("model", "instructions", "tools", "budget", "context", "summariser")
_READ = (
    "Question: {question}\n\nNotes on the earlier parts:\n{notes}\n\n"
    "Part {number} of {count}:\n{piece}\n\n"
    "Rewrite the notes with all that bears on the question. The next reader sees only your notes."
)
_ANSWER = "Notes on {read} of a text's {count} parts:\n{notes}\n\nAnswer from them: {question}"


async def chain(
    parent: Parent,
    factory: Factory,
    text: str,
    question: str,
    *,
    piece_tokens: int | None = None,
    budget: Budget | None = None,
) -> Result[Any]:
    """Answer a question about a long text. A new agent reads each piece, with the notes so far.

    One more answers from the last notes. A piece is by default a third of the model's window. If
    the budget ends before the text does, the answer covers what was read, and says why.
    """
    check_task(question, budget or Budget())
    model = sample(factory).model or (parent.model if isinstance(parent, Participant) else None)
    if model is None:
        raise TypeError("chain needs agents with a model: write partial(Reader, model=...)")
    size = model.window // 3 if piece_tokens is None else piece_tokens
    check_count("chain: piece_tokens", size)
    size = Decisions("chain", question).keep("size of a piece", size)
    pieces = list(_pieces(sendable(text), size))
    meter = Meter(budget or Budget(steps=_STEPS_FOR_EACH_PIECE * (len(pieces) + 1)))
    notes, read = "(none)", 0
    cut_short: StopReason | None = None

    def reader() -> Participant[Any]:
        """Notes are text, whatever the type of the answer."""
        if isinstance(agent := sample(factory), Agent) and agent._actorkit_output is not str:
            return Agent(**{option: getattr(agent, option) for option in _OPTIONS})
        return agent

    async def work(make: Factory, prompt: str, share: Budget) -> Result[Any]:
        name = name_for_one_task(parent, make, "reader")
        async with for_one_task(parent, make, name, stem="reader") as ref:
            result = await consult(ref, prompt, share)
        meter.add(result.usage, result.steps)
        meter.add_time(result.seconds)
        meter.judge_step(True)
        return result

    for piece in pieces:
        share = meter.share(final_input=len(notes) // 2)
        share = Decisions("chain step", read).keep("share of the budget", share, Share)
        if not isinstance(share, Budget):
            cut_short = share
            break
        where = {"number": read + 1, "count": len(pieces), "piece": piece}
        result = await work(reader, _READ.format(question=question, notes=notes, **where), share)
        if not result.text.strip() or result.stop_reason in ("length", "refused", "stuck"):
            cut_short = result.stop_reason
            break
        notes, read = result.text, read + 1
    if not isinstance(share := meter.share(), Budget):
        share = Budget(steps=1, tokens=None if budget is None else budget.tokens)
    prompt = _ANSWER.format(read=read, count=len(pieces), notes=notes, question=question)
    result = await work(factory, prompt, share)
    spent: dict[str, Any] = {"usage": meter.usage, "steps": meter.steps, "seconds": meter.seconds}
    return attrs.evolve(result, stop_reason=cut_short or result.stop_reason, **spent)


def _pieces(text: str, tokens: int) -> Iterator[str]:
    """Each ends with a paragraph, a line or a word, if there is one in its second half."""
    start = 0
    while start < len(text):
        piece = start_of(text[start : start + 4 * tokens], tokens)
        if start + len(piece) < len(text):
            ends = (piece.rfind(gap) + len(gap) for gap in ("\n\n", "\n", "。", " "))
            piece = piece[: next((end for end in ends if end > max(len(piece) // 2, 2)), None)]
        yield piece
        start += len(piece)
