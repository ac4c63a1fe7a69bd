from __future__ import annotations

from functools import partial
from typing import Any, Literal

import attrs

from supervisors.policy import check_choice

from ..core.data.codec import dumps
from ..core.store import Record
from ..core.system import System
from ..trace import layout
from ..trace.reader import open_trace
from ..trace.recorder import Recorder
from ..trace.recording import fill_in
from ..trace.timeline import beginning
from ..trace.values import brief, untagged
from .effects import Commit, once
from .keeping import keeping_of
from .notes import Note
from .scopes import Caller, ScopeError, calling_actor

_COMPLAINTS = {
    "misunderstood": "The request was misunderstood.",
    "wrong_tool": "The wrong tool was used{tools}.",
    "incomplete": "The answer was incomplete.",
}
_GOOD, _BAD = 0.8, 0.5
_LONGEST_TEXT = 10_000
_LONGEST_TASK = 2000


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
    id, agent = (
        (run, None)
        if isinstance(run, str)
        else (getattr(run, "run", None), getattr(run, "agent", None))
    )
    if not isinstance(id, str):
        raise TypeError(f"feedback is for a spawned agent's Result or a run's id, not {run!r:.100}")
    if not isinstance(feedback, Feedback):
        raise TypeError(f"write Feedback(text, kind=..., score=...), not {feedback!r:.100}")
    work = partial(_attach, caller, id, agent, feedback)
    return await once(
        caller.runtime, "memory.feedback", {"run": id, "feedback": feedback}, Case, work
    )


async def _attach(
    caller: Caller, run: str, agent: str | None, feedback: Feedback, commit: Commit
) -> Case:
    runtime = caller.runtime
    if not isinstance(recorder := runtime.tap, Recorder):
        raise ValueError('feedback attaches to the trace: write open_system(store="agents.db")')
    async with open_trace(System(runtime)) as trace:
        spans = sorted(await trace._shelf.all_spans(run), key=beginning)
        turns = [it for it in spans if it["kind"] == "turn"]
        thinking = {it.get("turn") for it in spans if it["kind"] == "model"}
        named = [it for it in reversed(turns) if it["path"] == agent]
        if not (choices := named or [it for it in turns if it["id"] in thinking] or turns):
            raise ValueError(f"the run {run} is a call outside the actors: nobody could learn")
        turn = choices[0]
        above = [it for it in turns if turn["path"].startswith(f"{it['path']}/")][:1]
        for each in (turn, *above):
            await fill_in(trace._shelf, each, ("input", "output"))
    session = turn.get("session")
    if (calling_actor() or caller.session) and caller.session != session:
        raise ScopeError(f"the run {run} belongs to another session")
    if caller.actor and session is None and not f"{turn['path']}/".startswith(f"{caller.actor}/"):
        raise ScopeError(
            f"{caller.actor} may judge only its own runs, its children's and its session's"
        )
    tools = (it["name"] for it in spans if it["kind"] == "tool" and it.get("parent") == turn["id"])
    own = tuple(dict.fromkeys(it for it in tools if not it.startswith(("memory.", "session."))))
    task = _text_in(turn.get("input"), "prompt", _LONGEST_TASK) or turn["name"]
    for prompt in (_text_in(it.get("input"), "prompt", _LONGEST_TASK) for it in above):
        task = prompt if prompt and prompt in task else task  # Without its team's briefing.
    answer = _text_in(turn.get("output"), "text", _LONGEST_TEXT)
    case = Case(run, turn.get("to") or turn["path"], session, task, answer, own)
    fields = attrs.asdict(feedback) | {"agent": turn["path"], "time": runtime.now()}
    key = f"{layout.key_of(run)}/{keeping_of(runtime).new_id()}"
    until = runtime.now() + keeping_of(runtime).records.retention.trace
    data = dumps(recorder.masks.json("feedback", fields))
    await commit([Record(layout.OWNER, layout.FEEDBACK, key, data, None, until)], case)
    return case


def _text_in(data: Any, field: str, most: int) -> str:
    data = untagged(data)
    if isinstance(data, dict) and (field in data or len(data) == 1):
        data = data.get(field, next(iter(data.values())))
    return "" if data is None else brief(data, most).strip()


def lesson_from(case: Case, feedback: Feedback) -> Note | None:
    """Its title is the task, which is how a similar one finds it."""
    about: dict[str, Any] = {"title": case.task, "source": f"run {case.run}"}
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
