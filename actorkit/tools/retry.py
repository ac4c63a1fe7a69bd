from typing import Any

import attrs

from supervisors.policy import Backoff, check_count

from ..core.errors import Deadlock
from ..core.handlers import Raises, exception_types


def _exception_types(given: Raises) -> tuple[type[Exception], ...]:
    return exception_types("Retry: on", given)


@attrs.frozen(kw_only=True)
class Retry:
    """Call a tool up to `attempts` times in all, while it fails with one of the errors in `on`.

    `on` has no default, because only you know which failures are safe to repeat.
    """

    on: tuple[type[Exception], ...] = attrs.field(converter=_exception_types)
    attempts: int = 3
    backoff: Backoff | None = Backoff()

    def __attrs_post_init__(self) -> None:
        check_count("Retry: attempts", self.attempts)
        backoff: Any = self.backoff
        if not isinstance(backoff, Backoff | None):
            raise TypeError(f"Retry: backoff must be a Backoff or None, not {backoff!r}")


def should_retry(retry: Retry, error: Exception, attempts_made: int) -> bool:
    # A deadlock would only be found again: the caller still holds what it held.
    repeatable = isinstance(error, retry.on) and not isinstance(error, Deadlock)
    return repeatable and attempts_made < retry.attempts
