"""Sorting failures. Retries, breakers, rate limits and jobs all ask `classify`."""

from __future__ import annotations

import re
import socket
import ssl
from collections.abc import Callable, Iterator
from typing import Literal, get_args

import attrs

from mailboxes import MailboxFull
from supervisors.utils import check_choice, check_seconds, leaf_errors

from ..base import ActorCrashed, ActorStopped, DataError, StoreError, stored_as
from ..core import current_runtime, logger, system_time
from .replies import headers_of, status_of, text_of, wait_in_error

FailureKind = Literal["timeout", "rate_limit", "permission", "invalid_input", "service", "logic"]
KINDS: tuple[FailureKind, ...] = get_args(FailureKind)

_MOST_CAUSES = 8
_BY_STATUS: dict[int, FailureKind] = {408: "timeout", 429: "rate_limit", 504: "timeout"}
_BY_STATUS |= dict.fromkeys((401, 402, 403, 407), "permission")
_OUTSIDE = (ConnectionError, socket.gaierror, ssl.SSLError, ActorStopped, MailboxFull, StoreError)
_WRONG_PLACE = (FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError)
# HTTP clients and SDKs are known by the names of their classes, so that none has to be imported.
_BY_NAME: dict[FailureKind, re.Pattern[str]] = {
    "timeout": re.compile("Timeout"),
    "rate_limit": re.compile("RateLimit|TooManyRequests"),
    "service": re.compile("Connect|Transport|Network|Protocol|Unavailable|Overloaded|BrokenWorker"),
}
# These come as a 429 too, but no retry will mend them.
_OUT_OF_MONEY = re.compile(r"insufficient_quota|spend(ing)?.(limit|cap)|API usage limits", re.I)
_BY_WORDS: dict[FailureKind, re.Pattern[str]] = {
    "permission": re.compile(r"\b(suspended|banned)\b", re.IGNORECASE),
    "rate_limit": re.compile(r"\brate.?limit|too many requests", re.IGNORECASE),
}


@attrs.frozen
class Diagnosis:
    """What kind of failure it is, and for how many seconds the other side asked us to wait."""

    kind: FailureKind
    retry_after: float | None = None

    def __attrs_post_init__(self) -> None:
        check_choice("Diagnosis: kind", self.kind, KINDS)
        if self.retry_after is not None:
            check_seconds("Diagnosis: retry_after", self.retry_after, zero=True)


Classifier = Callable[[BaseException], Diagnosis | None]


@stored_as("actorkit.tools.classifier.Diagnosed")
class Diagnosed(Exception):
    """An error of ours that knows what it is."""

    _diagnosis = Diagnosis("service")


def classify(error: BaseException) -> Diagnosis:
    """Sort a failure: by the system's `classifiers` first, then by status, class and words.

    An error that says nothing itself is judged by its cause. A group is judged by the member that
    asks for the longest wait, or else by its first.
    """
    return max(map(_classify_one, leaf_errors(error)), key=lambda each: each.retry_after or 0)


def _classify_one(error: BaseException) -> Diagnosis:
    runtime, causes = current_runtime.get(), list(_with_causes(error))
    for classifier in () if runtime is None else runtime.classifiers:
        for cause in causes:
            if (diagnosis := _ask(classifier, cause)) is not None:
                return diagnosis
    found = [_built_in(cause) for cause in causes if not isinstance(cause, ActorCrashed)]
    kind = next((each.kind for each in found if each.kind != "logic"), None)
    wait = next((each.retry_after for each in found if each.retry_after is not None), None)
    return Diagnosis(kind or "logic", wait)


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(_MOST_CAUSES):
        if error is None:
            return
        yield from leaf_errors(error)
        reason = getattr(error, "reason", None)  # urllib's way to wrap an error.
        error = error.__cause__ or (reason if isinstance(reason, BaseException) else None)


def _ask(classifier: Callable[[BaseException], object], error: BaseException) -> Diagnosis | None:
    try:
        diagnosis = classifier(error)
    except Exception as failure:
        # Only its type: the error that it was given has not been cleared of secrets yet.
        name = type(failure).__name__
        logger.error("the classifier %r is passed over: it raised %s", classifier, name)
        return None
    if not isinstance(diagnosis, Diagnosis | None):
        logger.error("the classifier %r must return a Diagnosis or None", classifier)
        return None
    return diagnosis


def _built_in(error: BaseException) -> Diagnosis:
    if isinstance(error, Diagnosed):
        return error._diagnosis
    status, wait = status_of(error), wait_in_error(error, system_time())
    kind = _kind_by_class(error) if status is None else _kind_by_status(error, status)
    if kind == "logic" and wait is not None:
        kind = "rate_limit"
    # No wait mends bad input, though its reply may show a spent quota, or quote the input.
    return Diagnosis(kind, None if kind == "invalid_input" else wait)


def _kind_by_status(error: BaseException, status: int) -> FailureKind:
    if status < 500 and _OUT_OF_MONEY.search(f"{getattr(error, 'code', '')} {text_of(error)}"):
        return "permission"
    if status == 403 and _kind_by_words(error) != "permission":
        headers = headers_of(error)
        is_spent = "retry-after" in headers or headers.get("x-ratelimit-remaining") == "0"
        return "rate_limit" if is_spent else _kind_by_words(error) or "permission"
    return _BY_STATUS.get(status, "service" if status >= 500 else "invalid_input")


def _kind_by_class(error: BaseException) -> FailureKind:
    names = " ".join(cls.__name__ for cls in type(error).__mro__)
    by_name = next((kind for kind, name in _BY_NAME.items() if name.search(names)), None)
    if isinstance(error, PermissionError):
        return "permission"
    if by_name == "timeout":
        return by_name
    if (kind := _kind_by_words(error) or by_name) is not None:
        return kind
    if isinstance(error, _OUTSIDE):
        return "service"
    if isinstance(error, (ValueError, *_WRONG_PLACE)) and not isinstance(error, DataError):
        return "invalid_input"
    is_wrapper = isinstance(getattr(error, "reason", None), BaseException)
    return "service" if isinstance(error, OSError) and not is_wrapper else "logic"


def _kind_by_words(error: BaseException) -> FailureKind | None:
    text = text_of(error)
    return next((kind for kind, words in _BY_WORDS.items() if words.search(text)), None)
