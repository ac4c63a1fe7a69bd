from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import Any, Literal

import attrs

from supervisors.utils import check_choice

from ..actors import System
from ..base import stored_as
from ..codec import dumps
from ..store import Record, kinds
from ..trace import (
    Fields,
    NotFound,
    Recorder,
    TraceRecords,
    beginning,
    brief,
    fill_in,
    key_of_run,
    open_trace,
    untagged,
)
from .effects import Commit, once
from .notes import Note
from .scopes import Caller, ScopeError, calling_actor
from .service import keeping_of

_COMPLAINTS = {
    "misunderstood": "The request was misunderstood.",
    "wrong_tool": "The wrong tool was used{tools}.",
    "incomplete": "The answer was incomplete.",
}
_GOOD, _BAD = 0.8, 0.5
_LONGEST_TEXT = 10_000
_LONGEST_TASK = 2000


@stored_as("Feedback")
@attrs.frozen
class Feedback:
    """What a user or a check says of a run: any of `text`, `kind`, and a `score` from 0 to 1."""

    text: str = ""
    kind: Literal["misunderstood", "wrong_tool", "incomplete"] | None = attrs.field(
        default=None, kw_only=True
    )
    score: float | None = attrs.field(default=None, kw_only=True)
    by: str = attrs.field(default="user", kw_only=True)

    def __attrs_post_init__(self) -> None:
        if not all(isinstance(it, str) and len(it) <= _LONGEST_TEXT for it in (self.text, self.by)):
            raise ValueError(f"Feedback: text and by are up to {_LONGEST_TEXT:,} characters")
        if self.kind is not None:
            check_choice("Feedback: kind", self.kind, tuple(_COMPLAINTS))
        score = self.score
        if not (score is None or (type(score) in (int, float) and 0 <= score <= 1)):
            raise ValueError(f"Feedback: score is from 0 to 1, not {score!r}")
        if not self.text.strip() and self.kind is None and score is None:
            raise ValueError("Feedback needs a text, a kind or a score")


@stored_as("Case")
@attrs.frozen
class Case:
    """The turn that feedback is about."""

    run: str
    actor: str
    session: str | None
    task: str
    answer: str
    tools: tuple[str, ...]


async def attach(caller: Caller, run: Any, feedback: Feedback) -> Case:
    """Whoever has a `Result` knows all that it holds, and may judge it."""
    if not isinstance(feedback, Feedback):
        raise TypeError(f"write Feedback(text, kind=..., score=...), not {feedback!r:.100}")
    if not (isinstance(run, str) or hasattr(run, "stop_reason")):
        raise TypeError(f"feedback is for an agent's Result or a run's id, not {run!r:.100}")
    id = run if isinstance(run, str) else run.run
    work = partial(_attach, caller, run, id, feedback)
    return await once(caller, "memory.feedback", {"run": id, "feedback": feedback}, Case, work)


async def _attach(
    caller: Caller, run: Any, id: str | None, feedback: Feedback, commit: Commit
) -> Case:
    runtime, keeping = caller.runtime, keeping_of(caller.runtime)
    if not isinstance(recorder := runtime.interceptor, Recorder) or id is None:
        if isinstance(run, str):
            raise ValueError('a run\'s id needs the trace: write open_system(store="agents.db")')
        return _case_of(run, [])
    async with open_trace(System(runtime)) as trace:
        spans: list[Fields] = []
        with suppress(*() if isinstance(run, str) else (NotFound,)):
            spans = sorted(await trace._shelf.all_spans(id), key=beginning)
        case = (
            await _case_in(trace._shelf, spans, caller)
            if isinstance(run, str)
            else _case_of(run, spans)
        )
    fields = attrs.asdict(feedback) | {"agent": case.actor, "time": runtime.now()}
    key, until = (
        f"{key_of_run(id)}/{keeping.new_id()}",
        runtime.now() + kinds.TRACE_FEEDBACK.seconds_kept(keeping.records.retention),
    )
    data = dumps(recorder.masks.json("feedback", fields))
    await commit([Record(kinds.TRACE, kinds.TRACE_FEEDBACK, key, data, None, until)], case)
    return case


def _case_of(result: Any, spans: list[Fields]) -> Case:
    turns = [it["id"] for it in spans if (it["kind"], it["path"]) == ("turn", result.agent)]
    tools = _tools_of(turns[-1], spans) if turns else ()
    task, answer = result.prompt.strip() or "run", brief(result.text, _LONGEST_TEXT).strip()
    return Case(result.run or "", result.agent, result.session, task, answer, tools)


async def _case_in(shelf: TraceRecords, spans: list[Fields], caller: Caller) -> Case:
    """That of the first turn which called a model, or else of the first."""
    turns = [it for it in spans if it["kind"] == "turn"]
    thinking = {it.get("turn") for it in spans if it["kind"] == "model"}
    if (
        turn := next((it for it in turns if it["id"] in thinking), turns[0] if turns else None)
    ) is None:
        raise ValueError("that run is a call outside the actors: nobody could learn from it")
    session, is_own = turn.get("session"), f"{turn['path']}/".startswith(f"{caller.actor}/")
    if (calling_actor() or caller.session) and (
        caller.session != session or not (session or is_own)
    ):
        raise ScopeError(
            "by its id, an actor judges only a run of its session, or else its own or a child's:"
            " pass the agent's Result instead"
        )
    await fill_in(shelf, turn, ("input", "output"))
    task = _text_in(turn.get("input"), "prompt", _LONGEST_TASK) or turn["name"]
    answer = _text_in(turn.get("output"), "text", _LONGEST_TEXT)
    return Case(
        turn["run"],
        turn.get("to") or turn["path"],
        session,
        task,
        answer,
        _tools_of(turn["id"], spans),
    )


def _tools_of(turn: str, spans: list[Fields]) -> tuple[str, ...]:
    names = (it["name"] for it in spans if it["kind"] == "tool" and it.get("parent") == turn)
    return tuple(dict.fromkeys(it for it in names if not it.startswith(("memory.", "session."))))


def _text_in(data: Any, field: str, most: int) -> str:
    data = untagged(data)
    if isinstance(data, dict) and (field in data or len(data) == 1):
        data = data.get(field, next(iter(data.values())))
    return "" if data is None else brief(data, most).strip()


def lesson_from(case: Case, feedback: Feedback) -> Note | None:
    """Its title is the task, which is how a similar one finds it."""
    about: dict[str, Any] = {"title": case.task, "source": f"feedback {case.run}".strip()}
    about["tags"] = filter(None, ("feedback", feedback.kind))
    score = feedback.score
    if score is not None and score >= _GOOD and feedback.kind is None and case.answer:
        return Note(
            case.answer, kind="example", summary=brief(feedback.text, _LONGEST_TASK), **about
        )
    tools = f" (among {', '.join(case.tools[:10])})" if case.tools else ""
    parts = [_COMPLAINTS.get(feedback.kind or "", "").format(tools=tools), feedback.text.strip()]
    if not parts[1] and case.answer and (feedback.kind or (score is not None and score < _BAD)):
        parts.append(f"Rejected: {brief(case.answer)}")
    return Note(" ".join(filter(None, parts)), **about) if any(parts) else None
