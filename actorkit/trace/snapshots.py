"""Snapshots of a running system: its supervision tree, waits, semaphores and recent deadlocks."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from supervisors.lowlevel import Node, SupervisorNode

from ..actors import kind_of, state_of
from ..core import CYCLE_SEPARATOR, ActorCell, Runtime, SupervisedNode
from ..durable import Subject
from ..tools import Semaphore
from ..waitgraph import Wait, describe_activity, line_of_task, line_of_wait, unsupervised_waits
from .history import history_of
from .masks import Masks
from .open_span import OpenSpan
from .spans import CALLS, SpanFields
from .statistics import without_generated_part

Row = dict[str, Any]

_MAX_NODES = 2000
_MAX_IDLE_CHILDREN = 300
_MAX_ENDED = 300
_MAX_WAITS = 500
_MAX_LISTED = 20
_LONGEST_TEXT = 1000
_SLOW_TURN_SECONDS = 0.2
"""The snapshot shows a turn's current source line only if the turn has run for this long."""


class NodeChange(NamedTuple):
    """What `SnapshotBuilder.apply` needs to know of a node, as it was at the time of a change."""

    what: str
    row: Row
    is_member: bool
    is_worker: bool


class SnapshotBuilder:
    def __init__(self, runtime: Runtime, masks: Masks) -> None:
        self._runtime, self._masks = runtime, masks
        self.families: set[str] = set()
        # These are separate, so that sleeping family members do not push out the nodes that failed.
        self._stopped: dict[str, Row] = {}
        self._failed: dict[str, Row] = {}
        self._deadlocks: deque[Row] = deque(maxlen=_MAX_LISTED)
        self._omitted = 0

    def restore(self, earlier: Row) -> None:
        """Keep showing the nodes of the previous system, until their paths are used again."""
        self._deadlocks.extend(earlier["deadlocks"])
        families = {row["path"] for row in earlier["nodes"] if row["kind"] == "family"}
        for row in earlier["nodes"]:
            kept = {
                name: row[name]
                for name in ("path", "kind", "restarts", "error", "budget", "durable")
                if name in row
            }
            state = "asleep" if row["path"].rpartition("/")[0] in families else "stopped"
            state = row["state"] if row["state"] in ("failed", "asleep") else state
            self._keep_ended(kept | {"state": state})

    def change_of(self, what: str, node: Node) -> NodeChange:
        path, kind = node.path, kind_of(self._runtime, node)
        if kind == "family":
            self.families.add(path)
        if what in ("start", "restart"):
            return NodeChange(what, {"path": path}, False, False)
        row = {"path": path, "kind": kind, "restarts": node.restarts, "ended": self._runtime.now()}
        is_member = node.parent is not None and node.parent.path in self.families
        parent, _, name = path.rpartition("/")
        is_worker = parent in self._runtime.inboxes and without_generated_part(name) != name
        return NodeChange(what, row | _actor_fields(node), is_member, is_worker)

    def apply(self, change: NodeChange, error: str | None) -> None:
        """`error` has been masked."""
        what, row, is_member, is_worker = change
        earlier = self._failed.get(row["path"], {})
        if what in ("start", "restart"):
            # The node has recovered, so it must not be shown as failed when it stops.
            earlier["state"] = "stopped"
            return
        has_failed = what != "stop" or earlier.get("state") == "failed"
        row["state"] = "failed" if has_failed else "asleep" if is_member else "stopped"
        previous = earlier.get("error")
        if error := (previous or error) if what == "give_up" else (error or previous):
            row["error"] = error
        if is_worker and not has_failed and not error:
            return  # Its path is never used again, and its row would push out a useful row.
        self._keep_ended(row)

    def forget(self, subject: Subject) -> None:
        self._stopped = {row["path"]: row for row in _rows_without(self._stopped.values(), subject)}
        self._failed = {row["path"]: row for row in _rows_without(self._failed.values(), subject)}
        self._deadlocks = deque(_deadlocks_without(self._deadlocks, subject), maxlen=_MAX_LISTED)

    def add_deadlock(self, span: SpanFields) -> None:
        cycle = span.get("text", "").split(CYCLE_SEPARATOR)
        self._deadlocks.append(
            {"time": span["start"], "run": span.get("run"), "cycle": cycle, "text": span["error"]}
        )

    def snapshot(self) -> Row:
        return self.masked(self.unmasked_snapshot(()))

    def masked(self, snapshot: Row) -> Row:
        """Mask the result of `unmasked_snapshot` in place, and return it."""
        for row in snapshot["nodes"]:
            if "pending" in row:
                row["pending"] = list(map(self._masked_text, row["pending"]))
        for wait in snapshot["waits"]:
            wait["text"] = self._masked_text(wait["text"])
        return snapshot

    def _masked_text(self, text: str) -> str:
        return self._masks.text("wait", text)[:_LONGEST_TEXT]

    def unmasked_snapshot(self, opened: Iterable[OpenSpan]) -> Row:
        calls: dict[str, list[Row]] = {}
        for each in opened:
            own = calls.setdefault((span := each.span)["path"], [])
            if span["kind"] in CALLS and len(own) < _MAX_LISTED:
                own.append({"name": span["name"], "since": span["start"], "run": span["run"]})
        self._omitted, loop = 0, self._runtime.loop
        nodes = list(islice(self._descendants(self._runtime.root), _MAX_NODES))
        rows = {node.path: self._node_row(node, calls) for node in nodes}
        ended = (self._stopped | self._failed).items()
        rosters = (node.wait_node.actor_waits for node in nodes if isinstance(node, SupervisedNode))
        waits = (
            wait for actor_waits in (unsupervised_waits(loop), *rosters) for wait in actor_waits
        )
        semaphores = sorted(
            (_semaphore_row(state.semaphore) for state in loop.semaphores),
            key=lambda it: -it["waiting"],
        )
        return {
            "nodes": [*rows.values(), *(row for path, row in ended if path not in rows)],
            "omitted": self._omitted,
            "waits": [self._wait_row(wait) for wait in islice(waits, _MAX_WAITS)],
            "semaphores": semaphores[:_MAX_WAITS],
            "deadlocks": list(self._deadlocks),
        }

    def _keep_ended(self, row: Row) -> None:
        self._stopped.pop(row["path"], None)
        self._failed.pop(row["path"], None)
        rows = self._failed if "error" in row else self._stopped
        rows[row["path"]] = row
        if len(rows) > _MAX_ENDED:
            del rows[next(iter(rows))]

    def _descendants(self, node: Node) -> Iterator[Node]:
        """Yield the nodes below `node`, but only a limited number of each node's idle children."""
        branch = node.children if isinstance(node, ActorCell) else node
        children = list(branch.children.values()) if isinstance(branch, SupervisorNode) else []
        rest = children[_MAX_IDLE_CHILDREN:]
        busy = [
            each
            for each in rest
            if isinstance(each, ActorCell) and each.turn_loop.message is not None
        ]
        self._omitted += len(rest) - len(busy)
        for child in (*children[:_MAX_IDLE_CHILDREN], *busy):
            yield child
            yield from self._descendants(child)

    def _node_row(self, node: Node, calls: dict[str, list[Row]]) -> Row:
        runtime, path = self._runtime, node.path
        inbox, turn_loop = (
            runtime.inboxes.get(path),
            node.turn_loop if isinstance(node, ActorCell) else None,
        )
        row: Row = {"path": path, "kind": kind_of(runtime, node), "state": state_of(node)}
        row |= {"restarts": node.restarts, "queued": 0 if inbox is None else len(inbox.mailbox)}
        more = {"error": self._failed.get(path, {}).get("error"), "calls": calls.get(path)}
        if node.restarts and node.parent is not None:
            budget = node.parent.policy.budget
            more["restart_budget"] = [budget.restarts, budget.within]
        more |= _actor_fields(node)
        if inbox is not None:
            more["pending"] = inbox.describe()
        if turn_loop is not None and turn_loop.message is not None:
            more["handling"] = turn_loop.message.handler.name
            if (history := history_of(turn_loop)) and (opened := history.open_turn):
                more |= {"since": opened.span["start"], "run": opened.span["run"]}
            if runtime.loop.time() - turn_loop.began > _SLOW_TURN_SECONDS:
                more["at"] = line_of_task(turn_loop.wait_node)
        return row | {name: value for name, value in more.items() if value}

    def _wait_row(self, wait: Wait) -> Row:
        blockers = islice(wait.blockers(), _MAX_LISTED)
        return {
            "waiter": wait.wait_node.name,
            "text": describe_activity(wait.wait_node),
            "at": line_of_wait(wait.wait_node),
            "for": sorted({each.name for each in blockers} - {wait.wait_node.name}),
        }


def empty_snapshot() -> Row:
    return {"nodes": [], "omitted": 0, "waits": [], "semaphores": [], "deadlocks": []}


def snapshot_without(stored: Row, subject: Subject) -> Row:
    return stored | {
        "nodes": _rows_without(stored["nodes"], subject),
        "deadlocks": _deadlocks_without(stored["deadlocks"], subject),
        "waits": [
            wait
            for wait in stored["waits"]
            if not subject.is_named_in(wait["waiter"], wait["text"], *wait["for"])
        ],
        "semaphores": [
            it | {"holders": [name for name in it["holders"] if not subject.is_named_in(name)]}
            for it in stored["semaphores"]
        ],
    }


def _rows_without(rows: Iterable[Row], subject: Subject) -> list[Row]:
    """Drop the subject's rows. In other actors' rows, drop any text that names the subject."""
    kept = [dict(row) for row in rows if not subject.owns(row["path"])]
    for row in kept:
        if subject.is_named_in(row.get("error")):
            del row["error"]
        if "pending" in row:
            row["pending"] = [line for line in row["pending"] if not subject.is_named_in(line)]
    return kept


def _deadlocks_without(deadlocks: Iterable[Row], subject: Subject) -> list[Row]:
    return [it for it in deadlocks if not subject.is_named_in(it["text"], *it["cycle"])]


def _actor_fields(node: Node) -> Row:
    if not isinstance(node, ActorCell):
        return {}
    turn_loop = node.turn_loop
    facts = {
        "durable": turn_loop.inbox.durable,
        "budget": (history := history_of(turn_loop)) and history.budget,
    }
    return {name: value for name, value in facts.items() if value}


def _semaphore_row(semaphore: Semaphore[object]) -> Row:
    facts = semaphore.statistics()
    return {
        "name": semaphore.name,
        "size": facts.size,
        "held": len(facts.holders),
        "holders": facts.holders[:_MAX_LISTED],
        "waiting": len(facts.waiters),
    }


def _last_active(row: Row) -> float:
    is_inactive = row["state"] in ("stopped", "asleep", "failed") and "handling" not in row
    return float(row.get("ended", 0)) if is_inactive else math.inf


def merge_snapshots(snapshots: dict[str, Row]) -> Row | None:
    """Merge the snapshots of a cluster, which are keyed by the names of its nodes.

    If an actor has moved, its row comes from the node that runs it, or that ran it last.
    """
    if not snapshots:
        return None
    rows: dict[str, Row] = {}
    for name, own in snapshots.items():
        for row in own["nodes"]:
            if row["path"] not in rows or _last_active(row) >= _last_active(rows[row["path"]]):
                rows[row["path"]] = row | ({"node": name} if row.get("durable") else {})
    lists = ("waits", "semaphores", "deadlocks")
    merged: Row = {name: [it for own in snapshots.values() for it in own[name]] for name in lists}
    merged |= {name: sum(own[name] for own in snapshots.values()) for name in ("omitted", "lost")}
    return merged | {
        "nodes": list(rows.values()),
        "time": max(it["time"] for it in snapshots.values()),
    }
