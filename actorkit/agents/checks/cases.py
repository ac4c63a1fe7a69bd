"""A file of cases: JSON Lines, one object to a line."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import NamedTuple

from .judgement import weights_of

_MAX_FILE_BYTES = 64_000_000
_FIELDS = ("name", "prompt", "expected", "rubric")


class EvaluationCase(NamedTuple):
    name: str
    prompt: str
    expected: list[str]
    rubric: dict[str, float]


def read_cases(file: str | os.PathLike[str]) -> list[EvaluationCase]:
    """All of it is checked before any case runs, and an error names its line."""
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
