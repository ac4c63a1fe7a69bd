"""What every other folder needs: the errors, the stored names and the event loop."""

from .coroutines import awaiting_frames, run_each_step_with
from .errors import (
    ActorCrashed,
    ActorStopped,
    DataError,
    Deadlock,
    Interrupted,
    NotRecorded,
    OutcomeUnknown,
    ReplayDiverged,
    StoreError,
    StreamRestarted,
    linked_errors,
)
from .event_loop import Future, Loop, current_loop
from .extras import needs_extra
from .simulator import Simulator
from .stored_names import explicit_name, stored_as, stored_class_name, stored_error_name

__all__ = [
    "ActorCrashed",
    "ActorStopped",
    "DataError",
    "Deadlock",
    "Future",
    "Interrupted",
    "Loop",
    "NotRecorded",
    "OutcomeUnknown",
    "ReplayDiverged",
    "Simulator",
    "StoreError",
    "StreamRestarted",
    "awaiting_frames",
    "current_loop",
    "explicit_name",
    "linked_errors",
    "needs_extra",
    "run_each_step_with",
    "stored_as",
    "stored_class_name",
    "stored_error_name",
]
