"""The extension API, for libraries that add kinds of children.

docs/reference/supervisors.md describes it.
"""

from .ctrl_c import first_ctrl_c_goes_to_the_main_task as first_ctrl_c_goes_to_the_main_task
from .errors import NotRunning as NotRunning
from .incarnation import Incarnation as Incarnation, current_incarnation as current_incarnation
from .node import (
    Node as Node,
    TaskFunction as TaskFunction,
    TaskNode as TaskNode,
    child_path as child_path,
    child_time_limits as child_time_limits,
    name_of as name_of,
)
from .policy import (
    Exhausted as Exhausted,
    Policy as Policy,
    Restart as Restart,
    Strategy as Strategy,
    backoff_seconds as backoff_seconds,
)
from .supervisor_node import SupervisorNode as SupervisorNode
from .tree import Tree as Tree, TreeEvent as TreeEvent
