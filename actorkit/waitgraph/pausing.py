"""Finding the tasks that wait only for signals, and pausing the timeouts of their turns."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .nodes import WaitNode


def refresh_pause(start: WaitNode) -> None:
    """Pause `start` if it should be, and then those that waited only for it."""
    candidates = [start]
    while candidates:
        wait_node = candidates.pop()
        if not wait_node.paused and _waits_only_for_signals(wait_node):
            _set_paused(wait_node, True)
            candidates.extend(_waiting_for(wait_node))


def end_pause(start: WaitNode) -> None:
    """`start` has stopped waiting, so the clocks that stood still because of it run again."""
    _set_paused(start, False)
    resumed = [start]
    for wait_node in resumed:
        for waiter in _waiting_for(wait_node):
            if waiter.paused:
                _set_paused(waiter, False)
                resumed.append(waiter)
    for wait_node in resumed:
        refresh_pause(wait_node)  # Some have another reason to stay paused.


def _waits_only_for_signals(start: WaitNode) -> bool:
    found_signal = False
    seen = {start}
    stack = [iter((start,))]
    while stack:
        wait_node = next(stack[-1], None)
        if wait_node is None:
            stack.pop()
        elif wait_node.signal_waits or wait_node.paused:
            found_signal = True
        elif wait_node.wait is None or wait_node.wait.is_over():
            return False
        elif blockers := wait_node.wait.blockers():
            seen.add(wait_node)
            stack.append(blocker for blocker in blockers if blocker not in seen)
        else:
            return False
    return found_signal


def _waiting_for(wait_node: WaitNode) -> Iterator[WaitNode]:
    return (wait.wait_node for waits in wait_node.serves for wait in waits)


def _set_paused(wait_node: WaitNode, paused: bool) -> None:
    wait_node.paused = paused
    if wait_node.deadline is not None:
        wait_node.deadline.pause() if paused else wait_node.deadline.resume()
