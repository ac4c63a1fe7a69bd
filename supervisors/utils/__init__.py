"""Small helpers that `supervisors` shares with actorkit. They know nothing of supervision."""

from .checks import (
    check_choice as check_choice,
    check_count as check_count,
    check_name as check_name,
    check_seconds as check_seconds,
)
from .coroutines import awaiting_frames as awaiting_frames, run_each_step_with as run_each_step_with
from .exceptions import (
    as_crash as as_crash,
    as_one_error as as_one_error,
    is_cancellation_by_scope as is_cancellation_by_scope,
    leaf_errors as leaf_errors,
    unwrap_single_error as unwrap_single_error,
)
from .logs import (
    MULTILINE as MULTILINE,
    escape_controls as escape_controls,
    safe_logger as safe_logger,
)
from .urls import MASK as MASK, mask_url_credentials as mask_url_credentials
from .watchable import Watchable as Watchable
