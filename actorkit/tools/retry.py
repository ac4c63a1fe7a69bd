from __future__ import annotations

import math
from collections.abc import Iterable
from random import Random
from typing import Any

import attrs

from supervisors import Backoff
from supervisors.lowlevel import backoff_seconds
from supervisors.utils import check_choice, check_count, check_seconds

from ..base import Deadlock
from .breaker import BreakerOpen
from .classifier import KINDS, Diagnosis, FailureKind

Failure = type[Exception] | FailureKind


def _failures(given: Failure | Iterable[Failure]) -> tuple[Failure, ...]:
    failures: tuple[Any, ...] = tuple(given) if isinstance(given, tuple | list) else (given,)
    for failure in failures:
        if isinstance(failure, str):
            check_choice("Retry: on", failure, KINDS)
        elif not (isinstance(failure, type) and issubclass(failure, Exception)):
            raise TypeError(f"Retry: on takes exception classes or kinds of failure, not {given!r}")
    return failures


@attrs.frozen(kw_only=True)
class Retry:
    """Call a tool up to `attempts` times in all, while it fails in one of the ways in `on`.

    Those are exception classes, or kinds such as `"timeout"`. `on` has no default, because only you
    know which failures are safe to repeat. No attempt comes earlier than the server has asked, and
    no pause ends later than `deadline` seconds after the first began.
    """

    on: tuple[Failure, ...] = attrs.field(converter=_failures)
    attempts: int = 3
    backoff: Backoff | None = Backoff()
    deadline: float = 3600

    def __attrs_post_init__(self) -> None:
        check_count("Retry: attempts", self.attempts)
        check_seconds("Retry: deadline", self.deadline)
        backoff: Any = self.backoff
        if not isinstance(backoff, Backoff | None):
            raise TypeError(f"Retry: backoff must be a Backoff or None, not {backoff!r}")


def classes_of(retry: Retry | None) -> tuple[type[Exception], ...]:
    return () if retry is None else tuple(each for each in retry.on if isinstance(each, type))


def covers(retry: Retry, error: BaseException, diagnosis: Diagnosis) -> bool:
    if isinstance(error, Deadlock):
        return False  # It would only be found again: the caller still holds what it held.
    if isinstance(error, BreakerOpen):  # Failing fast is what the breaker is for.
        return any(issubclass(cls, BreakerOpen) for cls in classes_of(retry))
    return diagnosis.kind in retry.on or isinstance(error, classes_of(retry))


def next_pause(
    retry: Retry,
    diagnosis: Diagnosis,
    attempts_made: int,
    random: Random,
    *,
    spent: float,
    patience: float = math.inf,
) -> float | None:
    """None to give up. `patience` is how long the caller can wait, whatever the deadline."""
    asked = diagnosis.retry_after or 0
    if attempts_made >= retry.attempts or (asked and asked >= patience):
        return None
    pause = max(asked, backoff_seconds(retry.backoff, attempts_made - 1, random))
    return pause if spent + pause <= retry.deadline else None
