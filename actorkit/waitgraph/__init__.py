"""Which task waits for which. It finds deadlocks, and pauses timeouts during signal waits."""

from .deadlock import blockers_of, stuck_behind
from .describe_waits import describe_activity, describe_waits_of, line_of_wait
from .nodes import Strand, WaitList, current_strand, default_reporter, strand_of, unsupervised_waits
from .pausing import end_pause, refresh_pause
from .waits import LIBRARIES, TASK_BOTTOMS, Parked, Wait, Watched, reconsider

__all__ = [
    "LIBRARIES",
    "TASK_BOTTOMS",
    "Parked",
    "Strand",
    "Wait",
    "WaitList",
    "Watched",
    "blockers_of",
    "current_strand",
    "default_reporter",
    "describe_activity",
    "describe_waits_of",
    "end_pause",
    "line_of_wait",
    "reconsider",
    "refresh_pause",
    "strand_of",
    "stuck_behind",
    "unsupervised_waits",
]
