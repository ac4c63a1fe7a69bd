"""Decides whether a failed call is tried again, and after how long."""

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
    """Calls a tool again after certain failures.

    No attempt begins earlier than the server has asked. If the server's wait would pass a cancel
    scope's deadline or the turn's timeout, the error is raised at once. `Deadlock` is never
    retried, and `BreakerOpen` is retried only if `on` names that class.

    Args:
        on: The exception classes to retry, or kinds of failure such as `"timeout"`: see `classify`.
            There is no default, because only you know which failures are safe to repeat. Note that
            `TimeoutError` is an `OSError`.
        attempts: The maximum number of attempts, including the first.
        backoff: The pauses between attempts, or None for no pause.
        deadline: Give up if a pause would end more than this many seconds after the first attempt
            began.

    Raises:
        TypeError: `on` or `backoff` has the wrong type.
        ValueError: A kind of failure is unknown, or `attempts` or `deadline` is invalid.
    """

    on: tuple[Failure, ...] = attrs.field(converter=_failures)
    attempts: int = 3
    backoff: Backoff | None = Backoff()
    deadline: float = 3600

    def __attrs_post_init__(self) -> None:
        check_count("Retry: attempts", self.attempts)
        check_seconds("Retry: deadline", self.deadline)
        if not isinstance(self.backoff, Backoff | None):
            raise TypeError(f"Retry: backoff must be a Backoff or None, not {self.backoff!r}")


def retried_classes(retry: Retry | None) -> tuple[type[Exception], ...]:
    return () if retry is None else tuple(each for each in retry.on if isinstance(each, type))


def should_retry(retry: Retry, error: BaseException, diagnosis: Diagnosis) -> bool:
    if isinstance(error, Deadlock):
        return False  # The caller still holds its resources, so the deadlock would recur.
    if isinstance(error, BreakerOpen):  # A breaker should fail fast, unless `on` names this error.
        return any(issubclass(cls, BreakerOpen) for cls in retried_classes(retry))
    return diagnosis.kind in retry.on or isinstance(error, retried_classes(retry))


def next_pause(
    retry: Retry,
    diagnosis: Diagnosis,
    attempts_made: int,
    random: Random,
    *,
    spent: float,
    patience: float = math.inf,
) -> float | None:
    """Return the seconds to wait before the next attempt, or None to give up.

    `spent` is the time since the first attempt began. `patience` is how long the caller can still
    wait: if the server asks for that long or longer, the call gives up.
    """
    asked = diagnosis.retry_after or 0
    if attempts_made >= retry.attempts or (asked and asked >= patience):
        return None
    pause = max(asked, backoff_seconds(retry.backoff, attempts_made - 1, random))
    return pause if spent + pause <= retry.deadline else None
