"""Detects deadlocks across nodes, by edge chasing.

A call that has waited for a tick sends a probe, and each node forwards the probe along the calls
that its turn is waiting for. If the probe returns to the first call, that call is in a cycle. A
probe only passes calls with lower ids than its origin, so only one call of a cycle is broken.
"""

from __future__ import annotations

from ..base import Deadlock
from ..core import Runtime
from ..waitgraph import WaitNode, blockers_of, describe_activity, line_of_wait
from .calls import RemoteCall, RemoteCalls, RemoteWait
from .channel import EnvelopeChannel
from .envelopes import DeadlockProbe
from .placement import TICK
from .request_server import RequestServer

_MAX_ROWS = 100


class DeadlockProber:
    def __init__(
        self, runtime: Runtime, calls: RemoteCalls, server: RequestServer, channel: EnvelopeChannel
    ) -> None:
        self._runtime, self._calls, self._server, self._channel = runtime, calls, server, channel

    def send_probes(self) -> None:
        a_tick_ago = self._runtime.loop.time() - TICK
        for call in list(self._calls.open.values()):
            if call.wait and call.began < a_tick_ago and _is_waited_for(call.wait.wait_node):
                self._forward(call, call.id, [])

    def on_probe(self, probe: DeadlockProbe) -> None:
        served = self._server.served.get(probe.call)
        if served is None or served.wait_node is None or len(probe.rows) > _MAX_ROWS:
            return
        for wait, chain in _remote_waits_blocking(served.wait_node):
            rows = probe.rows + [[it.name, describe_activity(it), line_of_wait(it)] for it in chain]
            if wait.call.id == probe.origin:
                self._break(wait, rows)
            elif wait.call.id < probe.origin:
                self._forward(wait.call, probe.origin, rows)

    def _forward(self, call: RemoteCall, origin: str, rows: list[list[str]]) -> None:
        if call.node is not None:
            self._channel.to_node(call.node, DeadlockProbe(call.id, origin, rows))

    def _break(self, wait: RemoteWait, rows: list[list[str]]) -> None:
        names = list(dict.fromkeys(name for name, _, _ in rows))
        lines = dict.fromkeys(f"  {name}  {doing}  {place}".rstrip() for name, doing, place in rows)
        title = f"{', '.join(names)} wait for each other, across nodes"
        advice = "Let one of them go on without waiting: use tell or a @query."
        wait.break_with(error := Deadlock("\n".join([title, *lines, advice]), names))
        self._runtime.events.deadlock(wait.wait_node.name, error)


def _is_waited_for(wait_node: WaitNode) -> bool:
    return bool(wait_node.blocked_wait_lists) and not wait_node.paused


def _remote_waits_blocking(start: WaitNode) -> list[tuple[RemoteWait, list[WaitNode]]]:
    """The remote waits that must end before `start` can, each with the tasks that lead to it."""
    found, seen, queue = [], {start}, [(start, list[WaitNode]())]
    for wait_node, chain in queue:
        wait, blockers = wait_node.wait, blockers_of(wait_node)
        if isinstance(wait, RemoteWait) and not (wait.is_over() or wait_node.is_cancelled()):
            found.append((wait, chain))
        elif wait is not None and (wait.needs_all or len(blockers) == 1):
            queue += [(each, [*chain, each]) for each in blockers if each not in seen]
            seen.update(blockers)
    return found
