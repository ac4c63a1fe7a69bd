"""Sorts errors into kinds of failure, for retries, breakers, rate limits and jobs."""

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
from .responses import headers_of, status_of, text_of, wait_in_error

FailureKind = Literal["timeout", "rate_limit", "permission", "invalid_input", "service", "logic"]
KINDS: tuple[FailureKind, ...] = get_args(FailureKind)

_MAX_CAUSES = 8
_BY_STATUS: dict[int, FailureKind] = {
    401: "permission",
    402: "permission",
    403: "permission",
    407: "permission",
    408: "timeout",
    429: "rate_limit",
    504: "timeout",
}
_SERVICE_ERRORS = (
    ConnectionError,
    socket.gaierror,
    ssl.SSLError,
    ActorStopped,
    MailboxFull,
    StoreError,
)
_WRONG_PATH_ERRORS = (FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError)
# Errors of HTTP clients and SDKs are recognised by class name, so no client has to be imported.
_BY_NAME: dict[FailureKind, re.Pattern[str]] = {
    "timeout": re.compile("Timeout"),
    "rate_limit": re.compile("RateLimit|TooManyRequests"),
    "service": re.compile("Connect|Transport|Network|Protocol|Unavailable|Overloaded|BrokenWorker"),
}
# An exhausted budget may also have the status 429, but a retry cannot fix it.
_BUDGET_EXHAUSTED = re.compile(r"insufficient_quota|spend(ing)?.(limit|cap)|API usage limits", re.I)
_BY_WORDS: dict[FailureKind, re.Pattern[str]] = {
    "permission": re.compile(r"\b(suspended|banned)\b", re.IGNORECASE),
    "rate_limit": re.compile(r"\brate.?limit|too many requests", re.IGNORECASE),
}


@attrs.frozen
class Diagnosis:
    """The classification of an error.

    Args:
        kind: The kind of failure, such as `"timeout"` or `"rate_limit"`.
        retry_after: The seconds that the server asked us to wait, if it did.

    Raises:
        ValueError: The kind is unknown, or the wait is invalid.
    """

    kind: FailureKind
    retry_after: float | None = None

    def __attrs_post_init__(self) -> None:
        check_choice("Diagnosis: kind", self.kind, KINDS)
        if self.retry_after is not None:
            check_seconds("Diagnosis: retry_after", self.retry_after, zero=True)


Classifier = Callable[[BaseException], Diagnosis | None]


@stored_as("actorkit.tools.classifier.Diagnosed")
class Diagnosed(Exception):
    """The base class of actorkit's errors that carry their own diagnosis."""

    _diagnosis = Diagnosis("service")


def classify(error: BaseException) -> Diagnosis:
    """Find an error's kind of failure, and the wait that the server asked for.

    To add your own rules, pass `open_system(classifiers=[function])`. Each function is given the
    error and then each of its causes, and returns a `Diagnosis` or None. The built-in rules come
    last. They recognise the errors of urllib, httpx and similar clients by HTTP status, class name
    and text. If the error itself reveals nothing, its `__cause__` is used. The kinds are:

    - `timeout`: `TimeoutError`, a client's timeout, 408 and 504.
    - `rate_limit`: 429, a 403 with `Retry-After` or a spent quota, and "rate limit" in the text.
    - `permission`: `PermissionError`, 401, 402, 403, 407, "suspended" or "banned" in the text, and
      a spent budget such as `insufficient_quota`.
    - `invalid_input`: `ValueError`, a wrong path, and any other 4xx.
    - `service`: A connection error, any other `OSError`, any other 5xx, and a stopped actor.
    - `logic`: Everything else.

    The wait comes from the first of these sources that has one:

    - The error's attribute `retry_after`, in seconds.
    - The header `retry-after-ms` or `Retry-After`. A date is compared with the response's own
      `Date`.
    - The headers `x-ratelimit-reset` and `anthropic-ratelimit-*-reset`, for each quota of which
      nothing remains.
    - OpenAI's headers `x-ratelimit-reset-*`. The time until the quota is full is divided by the
      quota's limit.

    A phrase in the text of the error or its response is used if it names a longer wait. Examples
    are "try again in 1m30s" and "suspended until 2027-01-05T10:00Z". A time without a zone is UTC,
    and a date alone means the end of that day. The errors of urllib do not contain the response's
    body.

    Unreadable or negative waits, past times, and the waits of an `invalid_input` are ignored. No
    wait is longer than 90 days.

    Args:
        error: Any exception. A group is classified by the member that asks for the longest wait, or
            by its first member if none asks for a wait.

    Returns:
        The diagnosis. Its kind is `"logic"` if no rule matches.
    """
    return max(map(_classify_one, leaf_errors(error)), key=lambda each: each.retry_after or 0)


def _classify_one(error: BaseException) -> Diagnosis:
    runtime, causes = current_runtime.get(), list(_with_causes(error))
    for classifier in () if runtime is None else runtime.classifiers:
        for cause in causes:
            if (diagnosis := _run_classifier(classifier, cause)) is not None:
                return diagnosis
    found = [_classify_by_rules(cause) for cause in causes if not isinstance(cause, ActorCrashed)]
    kind = next((each.kind for each in found if each.kind != "logic"), None)
    wait = next((each.retry_after for each in found if each.retry_after is not None), None)
    return Diagnosis(kind or "logic", wait)


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(_MAX_CAUSES):
        if error is None:
            return
        yield from leaf_errors(error)
        reason = getattr(error, "reason", None)  # urllib's way to wrap an error.
        error = error.__cause__ or (reason if isinstance(reason, BaseException) else None)


def _run_classifier(
    classifier: Callable[[BaseException], object], error: BaseException
) -> Diagnosis | None:
    try:
        diagnosis = classifier(error)
    except Exception as failure:
        # Log only the type. The failure may quote the error, whose secrets are not masked yet.
        name = type(failure).__name__
        logger.error("the classifier %r is passed over: it raised %s", classifier, name)
        return None
    if not isinstance(diagnosis, Diagnosis | None):
        logger.error("the classifier %r must return a Diagnosis or None", classifier)
        return None
    return diagnosis


def _classify_by_rules(error: BaseException) -> Diagnosis:
    if isinstance(error, Diagnosed):
        return error._diagnosis
    status, wait = status_of(error), wait_in_error(error, system_time())
    kind = _kind_by_class(error) if status is None else _kind_by_status(error, status)
    if kind == "logic" and wait is not None:
        kind = "rate_limit"
    # Waiting cannot fix invalid input. Its response may still seem to ask for a wait, because it
    # shows an exhausted quota or quotes the input.
    return Diagnosis(kind, None if kind == "invalid_input" else wait)


def _kind_by_status(error: BaseException, status: int) -> FailureKind:
    if status < 500 and _BUDGET_EXHAUSTED.search(f"{getattr(error, 'code', '')} {text_of(error)}"):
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
    if isinstance(error, _SERVICE_ERRORS):
        return "service"
    if isinstance(error, (ValueError, *_WRONG_PATH_ERRORS)) and not isinstance(error, DataError):
        return "invalid_input"
    is_wrapper = isinstance(getattr(error, "reason", None), BaseException)
    return "service" if isinstance(error, OSError) and not is_wrapper else "logic"


def _kind_by_words(error: BaseException) -> FailureKind | None:
    text = text_of(error)
    return next((kind for kind, words in _BY_WORDS.items() if words.search(text)), None)
