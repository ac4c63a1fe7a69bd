"""Explains a run that was killed or has not ended.

Such a run has no error to follow. Its unfinished spans show what was in progress, and the snapshot
shows at which line each turn stands and whom it waits for.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple

from ...codec import Json
from ...trace import (
    CALLS,
    SENDS,
    UNFINISHED,
    NotFound,
    SpanFields,
    TraceRecords,
    brief,
    later_attempts,
    untagged,
)
from .chains import MAX_CHAIN_LENGTH, CauseFinder, Link, end_of

_MAX_LISTED = 10
_LONGEST_INPUT = 100
_UNITS = (("days", 86_400), ("hours", 3600), ("minutes", 60))


class Unfinished(NamedTuple):
    state: str
    """It is "killed", "resumed" or "hanging"."""
    chain: list[Link]
    details: list[str]
    is_durable: bool
    """Whether the store still has the message of the first link, so that its turn can resume."""
    is_member: bool = False
    """Whether the actor of the first link belongs to a family, which wakes it when needed."""


class UnfinishedRun:
    def __init__(self, records: TraceRecords, finder: CauseFinder) -> None:
        self._records, self._finder = records, finder
        snapshot = records.snapshot or {}
        self._actors: dict[str, Json] = {row["path"]: row for row in snapshot.get("nodes", ())}
        self._waits: list[Json] = snapshot.get("waits", [])
        self._semaphores: list[Json] = snapshot.get("semaphores", [])
        self._current_turns: dict[str, SpanFields | None] = {}

    async def explain(self, run: str) -> Unfinished | None:
        """Return None if all the run's turns have ended, and none of them was ever killed."""
        spans = await self._finder.spans_of(run)
        resumed = later_attempts(spans)
        kills = [it for it in spans if it["id"] in resumed and it["outcome"] == "killed"]
        history = [self._describe_resumption(it, resumed[it["id"]]) for it in kills[-_MAX_LISTED:]]
        if (first := await self._first_unfinished(spans, resumed)) is None:
            if not kills:
                return None
            return Unfinished("resumed", await self._chain_from(kills[-1]), history, True)
        chain = await self._chain_from(first)
        is_durable = await self._records.has_stored_message(first.get("to") or first["path"], run)
        is_killed = chain[0 if first["kind"] != "tell" else 1].span["outcome"] == "killed"
        details = [*history, *self._describe_program(chain, spans, is_killed, is_durable)]
        details += self._describe_chain(chain)
        linked = {link.span["id"] for link in chain}
        if others := [it for it in self._innermost(first) if it["id"] not in linked]:
            details.append(f"Also in progress: {_listed(others)}.")
        is_member = self._actors.get(first["path"].rpartition("/")[0], {}).get("kind") == "family"
        state = "killed" if is_killed else "hanging"
        return Unfinished(state, chain, details, is_durable, is_member)

    async def _first_unfinished(
        self, spans: list[SpanFields], resumed: dict[str, SpanFields]
    ) -> SpanFields | None:
        replaced = set(resumed)
        for span in spans:
            children = self._finder.children_of(span)
            if span["id"] in replaced:
                # A later attempt repeats the calls, but it does not send a told message again.
                cut_off = (it for it in children if it.get("outcome") == "killed")
                replaced.update(it["id"] for it in cut_off)
            elif span.get("outcome") in UNFINISHED or (
                span.get("outcome") == "suspended"
                and await self._records.has_stored_message(span["path"], span["run"])
            ):
                return span
        for span in spans:
            is_unhandled = span["kind"] == "tell" and not self._finder.children_of(span)
            if is_unhandled and not span.keys() & {"error", "delay", "timer", "recorded"}:
                # Only a turn that began earlier proves that the message is still in the mailbox.
                ahead = await self._turn_ahead_of(span)
                if ahead is not None and ahead["start"] <= span["start"]:
                    return span
        return None

    async def _chain_from(self, first: SpanFields) -> list[Link]:
        hows = {"killed": "was killed", "suspended": "is suspended", "running": "has not ended"}
        chain = [Link(first, hows.get(first["outcome"], "has not been handled"))]
        while len(chain) < MAX_CHAIN_LENGTH and (link := await self._next_link(chain[-1].span)):
            if any(each.span["id"] == link.span["id"] for each in chain):
                break
            chain.append(link)
        return chain

    async def _next_link(self, span: SpanFields) -> Link | None:
        if children := self._unfinished_children(span):
            is_running = children[0]["outcome"] == "running"
            return Link(children[0], "is in progress" if is_running else "was in progress")
        if span["kind"] in SENDS:
            turn = await self._turn_ahead_of(span)
            return Link(turn, "keeps the actor busy") if turn else None
        for semaphore in self._semaphores_awaited_by(span):
            for holder in semaphore["holders"]:
                if turn := await self._current_turn_of(holder):
                    return Link(turn, f"holds the semaphore {semaphore['name']}")
        return None

    def _unfinished_children(self, span: SpanFields) -> list[SpanFields]:
        children = self._finder.children_of(span)
        if span["outcome"] == "suspended":  # Suspending a turn cancels the calls in progress.
            cancelled = [it for it in children if it.get("outcome") == "cancelled"]
            return sorted(cancelled, key=end_of)[-1:]
        return [it for it in children if it.get("outcome") in UNFINISHED]

    def _innermost(self, span: SpanFields) -> list[SpanFields]:
        """Return the unfinished spans, at or below this span, that wait for no other span."""
        found, stack = [], [span]
        while stack:
            children = self._unfinished_children(each := stack.pop())
            stack += reversed(children)
            if not children:
                found.append(each)
        return found

    async def _turn_ahead_of(self, send: SpanFields) -> SpanFields | None:
        paths = [send["to"]]
        if self._actors.get(send["to"], {}).get("kind") == "pool":
            paths = [path for path in self._actors if path.rpartition("/")[0] == send["to"]]
        turns = [await self._current_turn_of(path) for path in paths[:_MAX_LISTED]]
        # The snapshot may be of a later program than the one that was killed during the send.
        if send["outcome"] == "killed":
            turns = [it for it in turns if it and it["outcome"] == "killed"]
        return turns[0] if turns and all(turns) else None

    async def _current_turn_of(self, path: str) -> SpanFields | None:
        if path not in self._current_turns and "run" in (row := self._actors.get(path, {})):
            self._current_turns[path] = None
            with suppress(NotFound):
                for span in await self._finder.spans_of(row["run"]):
                    if span["kind"] == "turn" and self._row_of(span) is row:
                        self._current_turns[path] = span
        return self._current_turns.get(path)

    def _row_of(self, span: SpanFields) -> Json:
        """Return the snapshot's row of the span's actor, if it shows the turn of this span."""
        row = self._actors.get(span["path"], {})
        if span["outcome"] not in UNFINISHED or row.get("run") != span["run"]:
            return {}
        turn = span if span["kind"] == "turn" else self._finder.span_with_id(span.get("turn"))
        return row if turn is not None and turn["start"] == row["since"] else {}

    def _semaphores_awaited_by(self, span: SpanFields) -> list[Json]:
        if not self._row_of(span):
            return []
        texts = [wait["text"] for wait in self._waits if wait["waiter"] == span["path"]]
        return [
            semaphore
            for semaphore in self._semaphores
            if any(text.endswith(f"waits for {semaphore['name']}") for text in texts)
        ]

    def _describe_resumption(self, killed: SpanFields, later: SpanFields) -> str:
        inside = [it for it in self._innermost(killed) if it is not killed]
        during = f" during {_listed(inside)}" if inside else ""
        ending = "" if later["outcome"] in UNFINISHED else f" Its outcome was: {later['outcome']}."
        return (
            f"The program was killed in {_title(killed)}{during}."
            f" The turn was resumed at {_clock(later['start'])}.{ending}"
        )

    def _describe_program(
        self, chain: list[Link], spans: list[SpanFields], is_killed: bool, is_durable: bool
    ) -> Iterator[str]:
        records, first = self._records, chain[0].span
        node = records.nodes.get(first["id"].partition("-")[0])
        if is_killed:
            seen = max(end_of(it) for it in spans if _system_of(it) == _system_of(first))
            who = "The program"
            if self._row_of(first) or (
                records.state == "killed" and records.is_latest(first["id"])
            ):
                process = node or records.opening
                who += f" (process {process['pid']} on {process['host']})"
                if records.snapshot and not records.nodes:
                    seen = max(seen, records.snapshot["time"])
            yield f"{who} was killed, or died, some time after {_clock(seen)}."
            yield "A call that ended after that time is still shown as in progress."
            if is_durable:
                yield f"{_title(first)} is durable. It resumes when a program runs its actor again."
            elif first["kind"] in CALLS:
                yield (
                    f"{_title(first)} was called outside a turn. It is resumed only if it belongs"
                    " to a durable pipeline."
                )
            else:
                yield f"The store has no message for {_title(first)}, so it will not resume."
        elif first["outcome"] == "suspended":
            yield (
                f"{_title(first)} was suspended at {_clock(end_of(first))}."
                " It is durable, and resumes when its actor runs again."
            )
        elif records.state == "silent" or (node and node["state"] != "alive"):
            yield (
                "The program has gone silent: it is dead, or its event loop is blocked."
                " What follows is its last known state, and a call may have ended since."
            )

    def _describe_chain(self, chain: list[Link]) -> Iterator[str]:
        for span, how, _ in chain[-_MAX_LISTED:]:
            row, title = self._row_of(span), _title(span)
            if span["run"] != chain[0].span["run"] and span["kind"] == "turn":
                title += f", which {how} in the run {span['run']},"
            at = f" at {row['at']}" if span["kind"] == "turn" and "at" in row else ""
            if span["outcome"] == "running":
                line = f", and is now{at}" if at else ""
                yield f"{title} has been in progress for {_length(span['duration'])}{line}."
            elif span["outcome"] in ("killed", "cancelled"):
                line = f", and was last seen{at}" if at else ""
                yield f"{title} had been in progress since {_clock(span['start'])}{line}."
            if span["kind"] == "wait" and "reason" in span:
                yield f"The signal is the answer to: {span['reason']}"
            if span["kind"] in SENDS and not self._finder.children_of(span):
                yield f"{span['to']} has not begun a turn for the message {span['name']}."
                pending = self._actors.get(span["to"], {}).get("pending", ())
                yield from (f"{span['to']} {it}." for it in pending if it.startswith("holds"))
            is_innermost = not self._unfinished_children(span)
            for each in self._semaphores_awaited_by(span) if is_innermost else ():
                yield (
                    f"{span['path']} waits for the semaphore {each['name']}, which is held by"
                    f" {', '.join(each['holders'])} ({each['held']} of {each['size']} in use)."
                )


def _system_of(span: SpanFields) -> str:
    return str(span["id"]).partition("-")[0]


def _title(span: SpanFields) -> str:
    if span["kind"] == "turn":
        return f"{span['path']}.{span['name']}"
    if span["kind"] == "wait":
        return f"wait for the signal {span['name']}"
    if span["kind"] in SENDS:
        return f"{span['kind']} {span['to']}.{span['name']}"
    has_input = span["kind"] in CALLS and span.get("input")
    given = f" {brief(untagged(span['input']), _LONGEST_INPUT)}" if has_input else ""
    return f"{span['name']}{given}"


def _listed(spans: list[SpanFields]) -> str:
    more = f" and {len(spans) - _MAX_LISTED:,} more" if len(spans) > _MAX_LISTED else ""
    return ", ".join(map(_title, spans[:_MAX_LISTED])) + more


def _clock(time: float) -> str:
    return f"{datetime.fromtimestamp(time).astimezone():%Y-%m-%d %H:%M:%S %Z}"


def _length(seconds: float) -> str:
    unit, size = next((each for each in _UNITS if seconds >= 2 * each[1]), ("seconds", 1))
    return f"{seconds / size:.1f} {unit}"
