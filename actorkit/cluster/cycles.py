"""Deadlocks across nodes. A wait that has lasted sends a probe along what it waits for, and is in
a cycle if that comes back. Only the highest call of a cycle gets its probe through.
"""

from __future__ import annotations

from ..base import Deadlock
from ..codec import Json
from ..core import Runtime
from ..waitgraph import WaitNode, blockers_of, describe_activity, line_of_wait
from .calls import Call, Far, RemoteCalls
from .channel import EnvelopeChannel
from .placement import TICK
from .request_server import RequestServer

_LONGEST = 100


class Cycles:
    def __init__(
        self, runtime: Runtime, calls: RemoteCalls, server: RequestServer, channel: EnvelopeChannel
    ) -> None:
        self._runtime, self._calls, self._server, self._channel = runtime, calls, server, channel

    def send_probes(self) -> None:
        old = self._runtime.loop.time() - TICK
        for call in list(self._calls.open.values()):
            if call.wait and call.began < old and _is_waited_for(call.wait.wait_node):
                self._pass_on(call, call.id, [])

    def take(self, probe: Json) -> None:
        served = self._server.served.get(probe["call"])
        if served is None or served.wait_node is None or len(probe["rows"]) > _LONGEST:
            return
        for far, way in _behind(served.wait_node):
            rows = [
                *probe["rows"],
                *([it.name, describe_activity(it), line_of_wait(it)] for it in way),
            ]
            if far.call.id == probe["origin"]:
                self._break(far, rows)
            elif far.call.id < probe["origin"]:
                self._pass_on(far.call, probe["origin"], rows)

    def _pass_on(self, call: Call, origin: str, rows: list[list[str]]) -> None:
        if call.node is not None:
            self._channel.to_node(
                call.node, {"verb": "probe", "call": call.id, "origin": origin, "rows": rows}
            )

    def _break(self, far: Far, rows: list[list[str]]) -> None:
        names = list(dict.fromkeys(name for name, _, _ in rows))
        lines = dict.fromkeys(f"  {name}  {doing}  {place}".rstrip() for name, doing, place in rows)
        title = f"{', '.join(names)} wait for each other, across nodes"
        advice = "Let one of them go on without waiting: use tell or a @query."
        far.break_with(error := Deadlock("\n".join([title, *lines, advice]), names))
        self._runtime.events.deadlock(far.wait_node.name, error)


def _is_waited_for(wait_node: WaitNode) -> bool:
    return bool(wait_node.blocked_wait_lists) and not wait_node.paused


def _behind(start: WaitNode) -> list[tuple[Far, list[WaitNode]]]:
    """The waits for other nodes without which it cannot go on, each with the way there."""
    found, seen, ways = [], {start}, [(start, list[WaitNode]())]
    for wait_node, way in ways:
        wait, blockers = wait_node.wait, blockers_of(wait_node)
        if isinstance(wait, Far) and not (wait.is_over() or wait_node.is_cancelled()):
            found.append((wait, way))
        elif wait is not None and (wait.needs_all or len(blockers) == 1):
            ways += [(each, [*way, each]) for each in blockers if each not in seen]
            seen.update(blockers)
    return found
