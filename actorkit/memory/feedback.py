"""Records feedback about a run in the trace, and turns the feedback into a lesson or an example."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Literal

import attrs

from supervisors.utils import check_choice

from ..actors import System
from ..base import stored_as
from ..codec import dumps
from ..store import Record, kinds
from ..trace import (
    NotFound,
    Recorder,
    SpanFields,
    TraceRecords,
    brief,
    key_of_run,
    load_full_values,
    open_trace,
    start_order_key,
    untagged,
)
from .effects import Commit, run_effect
from .notes import Note
from .scopes import CallerIdentity, ScopeError, calling_actor
from .service import MemoryService

if TYPE_CHECKING:
    from ..agents import Result

_COMPLAINTS = {
    "misunderstood": "The request was misunderstood.",
    "wrong_tool": "The wrong tool was used{tools}.",
    "incomplete": "The answer was incomplete.",
}
_GOOD_SCORE, _BAD_SCORE = 0.8, 0.5
_MAX_TEXT = 10_000
_MAX_TASK = 2000


@stored_as("Feedback")
@attrs.frozen
class Feedback:
    """The judgement of a run by a user or a check. Pass it to `Memory.feedback`.

    Args:
        text: What was wrong or right, in up to 10,000 characters.
        kind: The kind of mistake: `"misunderstood"`, `"wrong_tool"` or `"incomplete"`.
        score: From 0 to 1. With 0.8 or more and no `kind`, the answer becomes an example.
        by: Who gave the feedback.

    Raises:
        ValueError: A value is invalid, or none of `text`, `kind` and `score` is given.
    """

    text: str = ""
    kind: Literal["misunderstood", "wrong_tool", "incomplete"] | None = attrs.field(
        default=None, kw_only=True
    )
    score: float | None = attrs.field(default=None, kw_only=True)
    by: str = attrs.field(default="user", kw_only=True)

    def __attrs_post_init__(self) -> None:
        if not all(isinstance(it, str) and len(it) <= _MAX_TEXT for it in (self.text, self.by)):
            raise ValueError(f"Feedback: text and by are up to {_MAX_TEXT:,} characters")
        if self.kind is not None:
            check_choice("Feedback: kind", self.kind, tuple(_COMPLAINTS))
        if not (self.score is None or (type(self.score) in (int, float) and 0 <= self.score <= 1)):
            raise ValueError(f"Feedback: score is from 0 to 1, not {self.score!r}")
        if not self.text.strip() and self.kind is None and self.score is None:
            raise ValueError("Feedback needs a text, a kind or a score")


@stored_as("Case")
@attrs.frozen
class Case:
    """The turn that the feedback is about: who ran it, what was asked, and what was answered."""

    run: str
    actor: str
    session: str | None
    task: str
    answer: str
    tools: tuple[str, ...]


async def record_feedback(
    caller: CallerIdentity, run: str | Result[object], feedback: Feedback
) -> Case:
    """A `Result` needs no permission check, because the caller already has all that it holds."""
    if not isinstance(feedback, Feedback):
        raise TypeError(f"write Feedback(text, kind=..., score=...), not {feedback!r:.100}")
    if not (isinstance(run, str) or hasattr(run, "stop_reason")):
        raise TypeError(f"feedback is for an agent's Result or a run's id, not {run!r:.100}")
    id = run if isinstance(run, str) else run.run
    work = partial(_write_to_trace, caller, run, id, feedback)
    return await run_effect(
        caller, "memory.feedback", {"run": id, "feedback": feedback}, Case, work
    )


async def _write_to_trace(
    caller: CallerIdentity,
    run: str | Result[object],
    id: str | None,
    feedback: Feedback,
    commit: Commit[Case],
) -> Case:
    runtime, service = caller.runtime, caller.runtime.service(MemoryService)
    if not isinstance(recorder := runtime.interceptor, Recorder) or id is None:
        if isinstance(run, str):
            raise ValueError('a run\'s id needs the trace: write open_system(store="agents.db")')
        return _case_from_result(run, [])
    async with open_trace(System(runtime)) as trace:
        spans: list[SpanFields] = []
        # A `Result` describes the case well enough when the trace does not have the run.
        with suppress(*() if isinstance(run, str) else (NotFound,)):
            spans = sorted(await trace._records.all_spans(id), key=start_order_key)
        case = (
            await _case_from_trace(trace._records, spans, caller)
            if isinstance(run, str)
            else _case_from_result(run, spans)
        )
    fields = attrs.asdict(feedback) | {"agent": case.actor, "time": runtime.now()}
    record = Record(
        kinds.TRACE,
        kinds.TRACE_FEEDBACK,
        key=f"{key_of_run(id)}/{service.new_id()}",
        data=dumps(recorder.masks.json("feedback", fields)),
        expires=runtime.now() + kinds.TRACE_FEEDBACK.seconds_kept(service.records.retention),
    )
    await commit([record], case)
    return case


def _case_from_result(result: Result[object], spans: list[SpanFields]) -> Case:
    turns = [span["id"] for span in spans if (span["kind"], span["path"]) == ("turn", result.agent)]
    return Case(
        run=result.run or "",
        actor=result.agent,
        session=result.session,
        task=result.prompt.strip() or "run",
        answer=brief(result.text, _MAX_TEXT).strip(),
        tools=_tools_called_in(turns[-1], spans) if turns else (),
    )


async def _case_from_trace(
    records: TraceRecords, spans: list[SpanFields], caller: CallerIdentity
) -> Case:
    """Describe the first turn that called a model or, if there is none, the run's first turn."""
    if not (turns := [span for span in spans if span["kind"] == "turn"]):
        raise ValueError("that run is a call outside the actors: nobody could learn from it")
    with_model_call = {span.get("turn") for span in spans if span["kind"] == "model"}
    turn = next((turn for turn in turns if turn["id"] in with_model_call), turns[0])
    session, is_own = turn.get("session"), f"{turn['path']}/".startswith(f"{caller.actor}/")
    if (calling_actor() or caller.session) and (
        caller.session != session or not (session or is_own)
    ):
        raise ScopeError(
            "by its id, an actor judges only a run of its session, or else its own or a child's:"
            " pass the agent's Result instead"
        )
    await load_full_values(records, turn, ("input", "output"))
    return Case(
        run=turn["run"],
        actor=turn.get("to") or turn["path"],
        session=session,
        task=_text_in(turn, "input", "prompt", _MAX_TASK) or turn["name"],
        answer=_text_in(turn, "output", "text", _MAX_TEXT),
        tools=_tools_called_in(turn["id"], spans),
    )


def _tools_called_in(turn_id: str, spans: list[SpanFields]) -> tuple[str, ...]:
    names = (it["name"] for it in spans if it["kind"] == "tool" and it.get("parent") == turn_id)
    return tuple(dict.fromkeys(it for it in names if not it.startswith(("memory.", "session."))))


def _text_in(
    turn: SpanFields, part: Literal["input", "output"], field: str, max_length: int
) -> str:
    """Return `field` of the input or output as text, or else its only field, or else all of it."""
    data = untagged(turn.get(part))
    if isinstance(data, dict) and (field in data or len(data) == 1):
        data = data.get(field, next(iter(data.values())))
    return "" if data is None else brief(data, max_length).strip()


def note_from_feedback(case: Case, feedback: Feedback) -> Note | None:
    """The note's title is the task, so that a search for a similar task finds the note."""
    make_note = partial(
        Note,
        title=case.task,
        source=f"feedback {case.run}".strip(),
        tags=filter(None, ("feedback", feedback.kind)),
    )
    score = feedback.score
    if score is not None and score >= _GOOD_SCORE and feedback.kind is None and case.answer:
        return make_note(case.answer, kind="example", summary=brief(feedback.text, _MAX_TASK))
    tools = f" (among {', '.join(case.tools[:10])})" if case.tools else ""
    parts = [_COMPLAINTS.get(feedback.kind or "", "").format(tools=tools), feedback.text.strip()]
    is_rejected = feedback.kind or (score is not None and score < _BAD_SCORE)
    if is_rejected and case.answer and not feedback.text.strip():
        parts.append(f"Rejected: {brief(case.answer)}")
    return make_note(" ".join(filter(None, parts))) if any(parts) else None
