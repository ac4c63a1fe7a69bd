"""Finds the tasks that wait only for signals, and pauses the timeouts of their turns."""

from .nodes import WaitNode


def refresh_pause(start: WaitNode) -> None:
    """Pause `start` if it waits only for signals, and then check the nodes that wait for it."""
    candidates = [start]
    while candidates:
        node = candidates.pop()
        if not node.paused and _waits_only_for_signals(node):
            _set_paused(node, True)
            candidates.extend(node.possible_waiters())


def end_pause(start: WaitNode) -> None:
    """Resume `start`, which has stopped waiting, and the nodes that were paused because of it."""
    _set_paused(start, False)
    resumed = [start]
    for node in resumed:
        for waiter in node.possible_waiters():
            if waiter.paused:
                _set_paused(waiter, False)
                resumed.append(waiter)
    for node in resumed:
        refresh_pause(node)  # The node may have another reason to stay paused.


def _waits_only_for_signals(start: WaitNode) -> bool:
    found_signal = False
    seen = {start}
    stack = [iter((start,))]
    while stack:
        node = next(stack[-1], None)
        if node is None:
            stack.pop()
        elif node.signal_waits or node.paused:
            found_signal = True
        elif node.wait is None or node.wait.is_over():
            return False
        elif blockers := node.wait.blockers():
            seen.add(node)
            stack.append(blocker for blocker in blockers if blocker not in seen)
        else:
            return False
    return found_signal


def _set_paused(node: WaitNode, paused: bool) -> None:
    node.paused = paused
    if node.deadline is not None:
        node.deadline.pause() if paused else node.deadline.resume()
