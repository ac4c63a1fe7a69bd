"""Tracks which task waits for which, to find deadlocks and to pause timeouts in signal waits."""

from .deadlock import blockers_of as blockers_of, deadlocked_subgraph as deadlocked_subgraph
from .describe_waits import (
    describe_activity as describe_activity,
    describe_waits_of as describe_waits_of,
    line_of_task as line_of_task,
    line_of_wait as line_of_wait,
)
from .frames import (
    EVENT_LOOP_MODULES as EVENT_LOOP_MODULES,
    LIBRARY_PREFIXES as LIBRARY_PREFIXES,
    Line as Line,
    lines_awaited_by as lines_awaited_by,
)
from .nodes import (
    WaitList as WaitList,
    WaitNode as WaitNode,
    current_wait_node as current_wait_node,
    default_reporter as default_reporter,
    unsupervised_waits as unsupervised_waits,
    wait_node_of as wait_node_of,
    waits_for_subtree as waits_for_subtree,
)
from .pausing import end_pause as end_pause, refresh_pause as refresh_pause
from .waits import (
    ExternalWait as ExternalWait,
    Parked as Parked,
    Wait as Wait,
    recheck_wait as recheck_wait,
)
