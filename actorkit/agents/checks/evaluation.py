from __future__ import annotations

import math
import os
import re
import statistics
import unicodedata
from functools import partial

import anyio
import attrs

from supervisors.utils import check_count

from ...actors import Parent
from ...base import stored_as
from ...core import summary
from ...flow import gather
from ..errors import ModelError
from ..ledger import usage_of
from ..messages import Usage
from ..models.model import Model
from ..teams.members import (
    Factory,
    member_of,
    run_member,
    temporary_member,
    temporary_name,
    turn_loop_of,
)
from .cases import EvaluationCase, read_cases
from .judgement import judge

# Scripts from Thai on may have no spaces between words.
_WORD_CHARACTER = r"[^\W_\u0e00-\U0010ffff]"
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}\b)")
_TYPOGRAPHY = str.maketrans("\u2018\u2019\u201c\u201d\u2212", "''\"\"-")


@attrs.frozen
class CaseResult:
    """A case whose run or judge failed has an `error`, and scores 0."""

    name: str
    score: float
    output: str
    stop_reason: str
    usage: Usage
    duration: float
    error: str | None = None


@attrs.frozen
class Evaluation:
    """Print it for a table. `usage` is the agents', without the judge's; latencies are seconds."""

    cases: tuple[CaseResult, ...]
    score: float
    usage: Usage
    judge_usage: Usage
    p50: float
    p95: float

    def __str__(self) -> str:
        rows = [
            f"{each.score:5.2f} {each.usage.tokens:8} {each.duration:8.2f}  {each.name!r:.60}"
            f" {each.stop_reason if each.error is None else repr(each.error)[:200]}"
            for each in self.cases
        ]
        total = (
            f"{self.score:5.2f} {self.usage.tokens:8}  p50 {self.p50:.2f} s, p95 {self.p95:.2f} s"
        )
        return "\n".join(["score   tokens  seconds  case", *rows, total])


async def evaluate(
    parent: Parent,
    factory: Factory,
    cases: str | os.PathLike[str],
    *,
    judge_model: Model | None = None,
    limit: int = 4,
) -> Evaluation:
    """Give each case in a JSON Lines file to a new agent or team, and score its answer.

    A case has a `prompt`, and `expected` words or a `rubric` for the `judge_model`, or both.
    """
    check_count("evaluate: limit", limit)
    all_cases = await anyio.to_thread.run_sync(read_cases, cases)
    if judge_model is None and (case := next((each for each in all_cases if each.rubric), None)):
        raise ValueError(f"the case {case.name!r} has a rubric: pass judge_model=")
    runs = (partial(_run_case, parent, factory, judge_model, each) for each in all_cases)
    results, judge_usage = zip(*await gather(*runs, limit=limit), strict=True)
    times = sorted(each.duration for each in results)
    p50, p95 = (times[math.ceil(share * len(times)) - 1] for share in (0.5, 0.95))
    score = statistics.fmean(each.score for each in results)
    return Evaluation(
        results,
        score,
        sum((each.usage for each in results), Usage()),
        sum(judge_usage, Usage()),
        p50,
        p95,
    )


@stored_as("_try")
async def _run_case(
    parent: Parent, factory: Factory, judge_model: Model | None, case: EvaluationCase
) -> tuple[CaseResult, Usage]:
    async with temporary_member(
        parent, factory, temporary_name(parent, factory, "case"), prefix="case"
    ) as ref:
        turn_loop, began = turn_loop_of(ref), anyio.current_time()
        try:
            result = await run_member(ref, case.prompt, member_of(ref).budget)
        except Exception as error:
            duration = anyio.current_time() - began
            failed = CaseResult(
                case.name, 0, "", "failed", usage_of(turn_loop), duration, summary(error)
            )
            return failed, Usage()
        duration = anyio.current_time() - began
    unscored = CaseResult(case.name, 0, result.text, result.stop_reason, result.usage, duration)
    scores, judge_usage = [], Usage()
    if case.expected:
        scores.append(statistics.fmean(_contains(result.text, each) for each in case.expected))
    if case.rubric and judge_model is not None:
        given = {"question": case.prompt, "reference": "; ".join(case.expected)}
        try:
            judgement = await judge(judge_model, result.text, case.rubric, **given)
        except ModelError as error:
            return attrs.evolve(unscored, error=f"the judge: {error}"), judge_usage
        scores, judge_usage = [*scores, judgement.score], judgement.usage
    return attrs.evolve(unscored, score=statistics.fmean(scores)), judge_usage


def _contains(answer: str, expected: str) -> bool:
    """In any case and spacing, but not inside a longer word or number: 4 is not in 42 or -4."""
    wanted = _normalised(expected)
    before = f"(?<!{_WORD_CHARACTER})" if re.match(_WORD_CHARACTER, wanted) else ""
    before += r"(?<!\d[.,])(?<!(?<!\w)-)" if wanted[0].isdigit() else ""
    after = f"(?!{_WORD_CHARACTER})" if re.match(_WORD_CHARACTER, wanted[-1]) else ""
    after += r"(?![.,]\d)" if wanted[-1].isdigit() else ""
    return bool(re.search(before + re.escape(wanted) + after, _normalised(answer)))


def _normalised(text: str) -> str:
    text = unicodedata.normalize("NFKC", text).casefold().translate(_TYPOGRAPHY)
    return " ".join(_THOUSANDS.sub("", text).split())
