"""Functions that touch the outside world, and the guards that ration them."""

from .attempt import Guard as Guard
from .baseline import Baseline as Baseline
from .breaker import Breaker as Breaker, BreakerOpen as BreakerOpen
from .classifier import (
    Classifier as Classifier,
    Diagnosed as Diagnosed,
    Diagnosis as Diagnosis,
    FailureKind as FailureKind,
    classify as classify,
)
from .definition import Render as Render, Tool as Tool, tool as tool
from .idempotency import idempotency_key as idempotency_key
from .progress import report_progress as report_progress
from .rate_limit import RateLimit as RateLimit, limits_held as limits_held
from .read_only_mode import ReadOnly as ReadOnly, read_only as read_only
from .replies import status_of as status_of
from .retry import Retry as Retry, covers as covers, next_pause as next_pause
from .semaphore import Semaphore as Semaphore
from .shared_values import shared as shared
