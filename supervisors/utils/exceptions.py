"""Working with exception groups and cancellations."""

import math
from collections.abc import Iterator, Sequence

import anyio


def unwrap_single_error(error: BaseException) -> BaseException:
    """If `error` is a group with a single error in it, at any depth, return that error."""
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return error


def as_one_error(errors: Sequence[BaseException], title: str) -> BaseException:
    return errors[0] if len(errors) == 1 else BaseExceptionGroup(title, errors)


def leaf_errors(error: BaseException) -> Iterator[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        for member in error.exceptions:
            yield from leaf_errors(member)
    else:
        yield error


def _is_cancellation(error: BaseException) -> bool:
    cancelled = anyio.get_cancelled_exc_class()
    if isinstance(error, BaseExceptionGroup):
        return error.split(cancelled)[1] is None
    return isinstance(error, cancelled)


def is_cancellation_by_scope(error: BaseException) -> bool:
    """Whether `error` is a cancellation that a cancel scope around the caller will catch."""
    return _is_cancellation(error) and anyio.current_effective_deadline() == -math.inf


def as_crash(error: BaseException, who: str) -> BaseException:
    """Turn a cancellation that the supervisor did not ask for into an ordinary error.

    On asyncio, awaiting a cancelled future or task raises such a cancellation.
    """
    if not _is_cancellation(error):
        return error
    crash = RuntimeError(f"{who} was cancelled, but not by its supervisor")
    crash.__cause__ = error
    return crash
