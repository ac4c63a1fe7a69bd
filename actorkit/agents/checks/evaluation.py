"""Reads test cases from a JSON Lines file, runs an agent on each, and scores its answers."""

from __future__ import annotations

import json
import math
import os
import re
import statistics
import unicodedata
from functools import partial
from pathlib import Path
from typing import NamedTuple

import anyio
import attrs

from supervisors.utils import check_count

from ...actors import Parent
from ...base import stored_as
from ...core import summary
from ...flow import gather
from ..errors import ModelError
from ..ledger import usage_of
from ..models.model import Model
from ..teams.members import (
    Factory,
    member_of,
    run_member,
    temporary_member,
    temporary_name,
    turn_loop_of,
)
from ..usage import Usage
from .judgement import judge, weights_of

_MAX_FILE_BYTES = 64_000_000
_FIELDS = ("name", "prompt", "expected", "rubric")
# The scripts from Thai onwards in Unicode may have no spaces between words.
_WORD_CHARACTER = r"[^\W_\u0e00-\U0010ffff]"
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}\b)")
_TYPOGRAPHY = str.maketrans("\u2018\u2019\u201c\u201d\u2212", "''\"\"-")


@attrs.frozen
class CaseResult:
    """The outcome of one case of an evaluation.

    Attributes:
        name: The name of the case, or else its line number.
        score: From 0 to 1. The score is 0 if the run or the judge failed.
        output: The answer as text.
        stop_reason: Why the run ended, or "failed" if the run raised an error.
        usage: What the agent spent, without the judge.
        duration: How long the run took, in seconds.
        error: Why the run or the judge failed, or None.
    """

    name: str
    score: float
    output: str
    stop_reason: str
    usage: Usage
    duration: float
    error: str | None = None


@attrs.frozen
class Evaluation:
    """The outcome of `evaluate`. Print it to see a table.

    Attributes:
        cases: The result of each case, in the order of the file.
        score: The mean score of the cases.
        usage: What the agents spent, without the judge.
        judge_usage: What the judge spent.
        p50: The median duration of a case, in seconds.
        p95: The 95th percentile of the durations, in seconds.
    """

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


class EvaluationCase(NamedTuple):
    name: str
    prompt: str
    expected: list[str]
    rubric: dict[str, float]


async def evaluate(
    parent: Parent,
    factory: Factory,
    cases: str | os.PathLike[str],
    *,
    judge_model: Model | None = None,
    limit: int = 4,
) -> Evaluation:
    """Give each case in a file to a new agent or team, and score the answers.

    The file is JSON Lines in UTF-8, of at most 64 MB. The whole file is checked before any case
    runs, and an error names its line. A case needs `prompt`, and `expected` or `rubric`:

    - `prompt` is given to the agent.
    - `expected` is text, a number, or a list of them. The score is the share of the items that the
      answer contains as whole words, in upper or lower case.
    - `rubric` is graded as by `judge`. If a case also has `expected`, its score is the mean of the
      two scores.
    - `name` is optional.

    Args:
        parent: The system or actor that supervises the agents.
        factory: An agent class or a team class, or a function that returns an instance.
        cases: The path of a JSON Lines file.
        judge_model: The model that grades the cases that have a rubric.
        limit: How many cases run at once.

    Returns:
        The result of each case, and the totals. A case whose run or judge fails scores 0 and has an
        `error`.

    Raises:
        ValueError: The file is invalid, or a case has a rubric and there is no `judge_model`.
        OSError: The file cannot be read.

    If the call is cancelled, the working agents are stopped, and no results are returned.
    """
    check_count("evaluate: limit", limit)
    all_cases = await anyio.to_thread.run_sync(_read_cases, cases)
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
        try:
            judgement = await judge(
                judge_model,
                result.text,
                case.rubric,
                question=case.prompt,
                reference="; ".join(case.expected),
            )
        except ModelError as error:
            return attrs.evolve(unscored, error=f"the judge: {error}"), judge_usage
        scores, judge_usage = [*scores, judgement.score], judgement.usage
    return attrs.evolve(unscored, score=statistics.fmean(scores)), judge_usage


def _contains(answer: str, expected: str) -> bool:
    """Whether the answer contains the expected text, ignoring case and spacing.

    A match inside a longer word or number does not count, so 4 is not found in 42 or in -4.
    """
    wanted = _normalised(expected)
    before = f"(?<!{_WORD_CHARACTER})" if re.match(_WORD_CHARACTER, wanted) else ""
    before += r"(?<!\d[.,])(?<!(?<!\w)-)" if wanted[0].isdigit() else ""
    after = f"(?!{_WORD_CHARACTER})" if re.match(_WORD_CHARACTER, wanted[-1]) else ""
    after += r"(?![.,]\d)" if wanted[-1].isdigit() else ""
    return bool(re.search(before + re.escape(wanted) + after, _normalised(answer)))


def _normalised(text: str) -> str:
    text = unicodedata.normalize("NFKC", text).casefold().translate(_TYPOGRAPHY)
    return " ".join(_THOUSANDS.sub("", text).split())


def _read_cases(file: str | os.PathLike[str]) -> list[EvaluationCase]:
    """Read and validate the whole file, before any case runs. An error names the invalid line."""
    path, cases = Path(file), []
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise ValueError(f"{path} is larger than {_MAX_FILE_BYTES:,} bytes: split it")
    try:
        lines = path.read_text("utf-8-sig").split("\n")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 ({error}): save it as that") from None
    for number, line in enumerate(lines, 1):
        try:
            cases += [_parse_case(number, line)] if line.strip() else []
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
    if not cases:
        raise ValueError(f"{path} holds no cases")
    return cases


def _parse_case(number: int, line: str) -> EvaluationCase:
    try:
        data = json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", "too deep")
        raise ValueError(f"each line must be one JSON object in UTF-8 ({reason})") from None
    if not isinstance(data, dict):
        raise ValueError("each line must be one JSON object")
    fields = {key.strip().lower(): value for key, value in data.items() if value not in (None, "")}
    if unknown := [key for key in fields if key not in _FIELDS]:
        raise ValueError(f"there is no field {unknown[0]!r:.60}; a case has {', '.join(_FIELDS)}")
    if not (isinstance(prompt := fields.get("prompt"), str) and prompt.strip()):
        raise ValueError("a case needs a prompt, as text")
    expected = [_as_text(each) for each in _as_list(fields.get("expected", []))]
    rubric = fields.get("rubric") or {}
    weights = rubric and weights_of(rubric if isinstance(rubric, dict) else _as_list(rubric))
    if not (expected or weights):
        raise ValueError("a case needs what is expected, or a rubric")
    return EvaluationCase(str(fields.get("name", f"line {number}")), prompt, expected, weights)


def _as_list(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def _as_text(value: object) -> str:
    if isinstance(value, list | dict | None) or not str(value).strip():
        raise ValueError("expected is text or a number, or a list of those")
    return value if isinstance(value, str) else json.dumps(value)
