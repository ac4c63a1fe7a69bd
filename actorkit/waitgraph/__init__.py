"""Which task waits for which. It finds deadlocks, and pauses timeouts during signal waits."""

from .deadlock import blockers_of, stuck_behind
from .describe_waits import describe_activity, describe_waits_of, line_of_wait
from .nodes import (
    WaitList,
    WaitNode,
    current_wait_node,
    default_reporter,
    unsupervised_waits,
    wait_node_of,
)
from .pausing import end_pause, refresh_pause
from .waits import LIBRARIES, TASK_BOTTOMS, Parked, Wait, Watched, recheck_wait

__all__ = [
    "LIBRARIES",
    "TASK_BOTTOMS",
    "Parked",
    "Wait",
    "WaitList",
    "WaitNode",
    "Watched",
    "blockers_of",
    "current_wait_node",
    "default_reporter",
    "describe_activity",
    "describe_waits_of",
    "end_pause",
    "line_of_wait",
    "recheck_wait",
    "refresh_pause",
    "stuck_behind",
    "unsupervised_waits",
    "wait_node_of",
]
