"""Describes why a run failed, and finds the failures that the scenario itself would not notice."""

from __future__ import annotations

import traceback
from collections.abc import Iterator

import attrs
from trio.lowlevel import Task

from supervisors.utils import leaf_errors

from ..base import Deadlock
from ..base.trio_internals import will_wake_by_itself
from ..core import PendingAsk, Runtime, summary
from ..waitgraph import WaitNode
from .timeline import is_user_frame, line_of

# A younger turn is not reported as a hang when its system closes. It may only have needed more
# time.
_HANG_SECONDS = 10


@attrs.frozen
class Problem:
    kind: str
    """Two runs with the same kind of problem fail for the same reason."""
    text: str
    error: BaseException | None = None


def problem_from_error(error: BaseException, prefix: str = "") -> Problem:
    kinds, texts = set(), []
    for leaf in leaf_errors(error):
        text = summary(leaf).replace(f"{type(leaf).__module__}.", "", 1)
        frames = [each for each in traceback.walk_tb(leaf.__traceback__) if is_user_frame(each[0])]
        # A deadlock's text has its own source lines, and any of its waiters may receive the error.
        source, place = (
            line_of(*frames[-1]) if frames and not isinstance(leaf, Deadlock) else ("", "")
        )
        kinds.add(f"{type(leaf).__name__} {place}")
        texts.append(f"{text}\n  {source}  {place}".rstrip())
    return Problem(", ".join(sorted(kinds)), prefix + "\n".join(texts), error)


def is_always_a_bug(error: BaseException) -> bool:
    """Whether the error fails the run, even if a supervisor would recover from it."""
    return any(isinstance(leaf, Deadlock | AssertionError) for leaf in leaf_errors(error))


def unfinished_work(runtime: Runtime, last_serial: int) -> Iterator[tuple[str, str]]:
    """Yield the kind and description of each ask or turn that is stuck after the system drained."""
    # Work that a durable actor leaves waiting is safe in the store.
    inboxes = [
        one
        for one in runtime.inboxes.values()
        if not one.durable or one.has_pending_work(last_serial)
    ]
    for wait in (wait for inbox in inboxes for wait in inbox.waits):
        owed = isinstance(wait, PendingAsk) and wait.message.first_serial <= last_serial
        if owed and not wait.is_over():
            yield "An unanswered ask", f"{wait.wait_node.name} {wait.describe()}"
    for turn_loop in (turn_loop for inbox in inboxes for turn_loop in inbox.turn_loops):
        message, is_old = turn_loop.message, turn_loop.began + _HANG_SECONDS < runtime.loop.time()
        if (
            message
            and message.first_serial <= last_serial
            and is_old
            and not _can_make_progress(turn_loop.wait_node)
        ):
            yield "A hang", f"{turn_loop.path}.{message.handler.name} waits with no timer set"


def _can_make_progress(start: WaitNode) -> bool:
    """Whether a timer or a signal could wake the node's tasks, or any task that they wait for."""
    wait_nodes = [start]
    for wait_node in wait_nodes:
        if wait_node.paused or not isinstance(wait_node.task, Task):
            return True
        tasks = [wait_node.task]
        for task in tasks:
            if will_wake_by_itself(task):
                return True
            tasks += [child for nursery in task.child_nurseries for child in nursery.child_tasks]
        for wait in wait_node.actor_waits:
            if isinstance(wait, PendingAsk) and wait.message.options.delay:
                return True
            wait_nodes += [blocker for blocker in wait.blockers() if blocker not in wait_nodes]
    return False
