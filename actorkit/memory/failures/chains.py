"""From a failure to its first cause, one link at a time."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from ...store import LAST_KEY, kinds
from ...trace import CALLS, SENDS, UNFINISHED, Fields, NotFound, TraceRecords, in_order, key_of_time
from .signatures import signature_in

_LONGEST_CHAIN = 200
_MOST_NEARBY = 10_000
_BATCHES_ON_A_SIDE = 200
_SAME_MOMENT = 0.1
_LAST_CALLS = 3
_TELLING = 10
_READ_AGAIN_AFTER = 60
_SHARE_OF_THE_TIME = 0.4
_CUT_OFF = ("cancelled", "interrupted", "stopped", *UNFINISHED)
_NOTHING_CAME = re.compile("NoneType|UnboundLocalError|IndexError|KeyError")


class Link(NamedTuple):
    span: Fields
    how: str
    """What it has to do with the link before."""
    until: float | None = None
    """If it is blamed for the time that it took: when that was up."""


def end_of(span: Fields) -> float:
    return float(span["start"] + (span.get("duration") or 0))


def has_failed(span: Fields) -> bool:
    return "error" in span and span["kind"] in (*CALLS, *SENDS, "turn", "attempt", "wait")


class Chains:
    def __init__(self, shelf: TraceRecords) -> None:
        self._shelf = shelf
        self._runs: dict[str, list[Fields]] = {}
        self._children: defaultdict[str, list[Fields]] = defaultdict(list)
        self._around: tuple[float, float, list[Fields]] = (0, 0, [])

    async def spans_of(self, run: str) -> list[Fields]:
        if run not in self._runs:
            ordered, above = in_order(await self._shelf.all_spans(run)), list[Fields]()
            for span, depth in ordered:
                if above := above[:depth]:
                    self._children[above[-1]["id"]].append(span)
                above.append(span)
            self._runs[run] = [span for span, _ in ordered]
        return self._runs[run]

    async def of_run(self, run: str) -> list[Link]:
        """The failure first, and its first cause last. Empty if nothing went wrong."""
        link, chain = _failure_in(await self.spans_of(run)), list[Link]()
        while link is not None and len(chain) < _LONGEST_CHAIN:
            if any(each.span["id"] == link.span["id"] for each in chain):
                break
            chain.append(link)
            with suppress(NotFound):
                await self.spans_of(link.span["run"])
            link = await self._cause_of(link)
        return chain

    async def _cause_of(self, link: Link) -> Link | None:
        span, error = link.span, link.span.get("error", "")
        below = self._children[span["id"]]
        if link.until is not None and (
            span.get("outcome") != "raised" or end_of(span) > link.until
        ):
            return await self._slow_part_of(span, link.until)
        if found := _passed_on(span, below) or _repeated(below):
            return found
        if error.startswith(("BreakerOpen", "ReadOnly")):
            return await self._opener_of(span)
        if error.startswith("ActorStopped"):
            return await self._crash_behind(span)
        if span.get("failure") == "timeout":
            return await self._slow_part_of(span, end_of(span))
        return self._swallowed(span) if _NOTHING_CAME.search(error) else None

    async def _slow_part_of(self, span: Fields, until: float) -> Link | None:
        def took(each: Fields) -> float:
            return min(end_of(each), until) - float(each["start"])

        below = [it for it in self._children[span["id"]] if it["start"] <= until]
        if attempts := [it for it in below if it["kind"] == "attempt"]:
            is_the_last_slow = until - max(map(end_of, attempts)) > (1 - _SHARE_OF_THE_TIME) * took(
                span
            )
            return None if is_the_last_slow else Link(attempts[0], "made it try again")
        # Of branches that ran together, the one that was left unfinished is to blame.
        left = [it for it in below if it.get("outcome") in _CUT_OFF or end_of(it) > until]
        # The turn's own timeout counts all its calls; a deadline in its code, only the last.
        is_whole = span["kind"] != "turn" or "passed its timeout" in span.get(
            "error", "passed its timeout"
        )
        for choices, share in ((left, is_whole * _SHARE_OF_THE_TIME), (below, _SHARE_OF_THE_TIME)):
            longest = max((it for it in choices if "duration" in it), key=took, default=None)
            if longest is not None and took(longest) >= share * took(span):
                return Link(longest, "took up its time", until)
        if holders := span.get("held_by"):
            calls = (
                it
                for it in await self._nearby(until)
                if it["kind"] in CALLS and it["path"] in holders
            )
            held = [it for it in calls if it["start"] < until < end_of(it) and "held_by" not in it]
            return Link(max(held, key=took), "held the semaphore", until) if held else None
        if span["kind"] not in SENDS:
            return None
        turns = (it for it in await self._nearby(until) if it["kind"] == "turn")
        ahead = (it for it in turns if it.get("to", it["path"]) == span["to"] and it not in below)
        busy = [it for it in ahead if it["start"] < until and end_of(it) > span["start"]]
        return Link(max(busy, key=took), "kept the actor busy", until) if busy else None

    async def _opener_of(self, span: Fields) -> Link | None:
        nearby = await self._nearby(end_of(span))
        events = (it for it in nearby if (it["kind"], it.get("outcome")) == ("breaker", "open"))
        openings = (it for it in events if f"{it['name']} is open" in span["error"])
        if (opening := _last_before(end_of(span), openings)) is None:
            return None
        calls = (it for it in nearby if it["kind"] in (*CALLS, "attempt") and has_failed(it))
        own = (it for it in calls if it["path"] == opening["path"] and it["id"] != span["id"])
        failures = (it for it in own if not it["error"].startswith("BreakerOpen"))
        call = min(failures, key=lambda it: abs(end_of(it) - opening["start"]), default=None)
        is_then = call is not None and abs(end_of(call) - opening["start"]) <= _SAME_MOMENT
        return Link(call, "opened the breaker") if call and is_then else None

    async def _crash_behind(self, span: Fields) -> Link | None:
        """Its own actor's; or else, at the same moment, a parent's or a sibling's."""
        path, time = span.get("to") or span["path"], end_of(span)
        crashes = [it for it in await self._nearby(time) if it.get("outcome") == "crashed"]
        own = (it for it in crashes if f"{path}/".startswith(f"{it['path']}/"))
        beside = (it for it in crashes if it["path"].rpartition("/")[0] == path.rpartition("/")[0])
        then = [it for it in (*own, *beside) if end_of(it) >= time - 2 * _SAME_MOMENT]
        turns = (
            it for it in await self._nearby(time) if (it["kind"], it["path"]) == ("turn", path)
        )
        last = _last_before(time, turns) if span["kind"] in SENDS else None
        crash = last if last in crashes else _last_before(time, then)
        return Link(crash, "stopped the actor") if crash else None

    def _swallowed(self, span: Fields, depth: int = 0) -> Link | None:
        """A value is missing: a late call gave nothing after a failure, or the last failed."""
        asked = (it for it in self._children[span["id"]] if it["kind"] in (*CALLS, "ask", "turn"))
        last = sorted(asked, key=end_of, reverse=True)[:_LAST_CALLS]
        for each in last if depth < _LONGEST_CHAIN else ():
            if not (has_failed(each) or each.get("output")) and (
                found := self._swallowed(each, depth + 1)
            ):
                return found
        is_lost = bool(last) and has_failed(last[0])
        return (
            Link(last[0], "failed before, and probably left a value missing") if is_lost else None
        )

    async def _nearby(self, time: float) -> list[Fields]:
        """Of all runs: what ended around then, and what has not ended."""
        first, last, spans = self._around
        if first < time <= last:
            return spans
        shelf, key = self._shelf, key_of_time(time + 1)
        spans = shelf.spans_in(await shelf.read(kinds.TRACE_OPEN, "", LAST_KEY, limit=1000))
        for page in await shelf.read(kinds.TRACE_ROOTS, "", LAST_KEY, limit=200, backwards=True):
            spans += shelf.spans_in([page]) if "/open/" in page.key else []
        for ends, backwards in ((("", key), True), ((key, LAST_KEY), False)):
            most = len(spans) + _MOST_NEARBY
            batches = await shelf.read(
                kinds.TRACE_BATCH, *ends, limit=_BATCHES_ON_A_SIDE, backwards=backwards
            )
            for kind, place in (place for batch in batches for place in kinds.parse(batch)):
                if len(spans) < most:
                    spans += shelf.spans_in(await shelf.read(kind, place, place))
        self._around = time - _READ_AGAIN_AFTER, time + _READ_AGAIN_AFTER, spans
        return spans


def _failure_in(spans: list[Fields]) -> Link | None:
    root = [it for it in spans if "parent" not in it][-1]
    if has_failed(root):
        return Link(root, "failed", end_of(root) if root["outcome"] == "interrupted" else None)
    turns = {it["id"]: it for it in spans if it["kind"] == "turn"}
    is_stuck = (it for it in spans if (it["kind"], it.get("outcome")) == ("agent", "stuck"))
    for sign in (*(it for it in spans if it["kind"] == "dead_letter"), *is_stuck):
        return Link(turns.get(sign.get("parent", ""), sign), "failed")
    if crashes := [it for it in turns.values() if it["outcome"] == "crashed"]:
        return Link(max(reversed(crashes), key=lambda it: (end_of(it), -it["start"])), "failed")
    if deadlock := next((it for it in spans if it["kind"] == "deadlock"), None):
        return Link(deadlock, "failed")
    # A turn that a kill cut off is no failure once it has run again.
    last = {(it["path"], it["name"], it.get("parent")): it for it in turns.values()}
    unfinished = next((it for it in last.values() if it["outcome"] in UNFINISHED), None)
    unfinished = unfinished or (root if root["outcome"] in UNFINISHED else None)
    return Link(unfinished, "has not ended", end_of(unfinished)) if unfinished else None


def _passed_on(span: Fields, below: list[Fields]) -> Link | None:
    """An error that was passed on, or wrapped, is in the traceback. One that was handled is not."""
    text = "\n".join(span.get(name, "") for name in ("error", "traceback", "context")) + "\n"
    failed = sorted((it for it in below if has_failed(it) and it["kind"] != "attempt"), key=end_of)
    latest = {it["error"].partition("\n")[0]: it for it in failed}
    named = [
        it
        for line, it in latest.items()
        if f"{line}\n" in text
        or (line.endswith("…") and line[:-1] in text)
        or (len(words := line.partition(": ")[2]) >= _TELLING and words in span.get("error", ""))
    ]
    # One that another quotes is only a namesake of what lies behind that other.
    own = [
        it
        for it in named
        if not any(it is not other and it["error"] in other["error"] for other in named)
    ]
    return Link(min(own or named, key=end_of), "passed on its error") if named else None


def _repeated(below: list[Fields]) -> Link | None:
    """What an agent kept failing at."""
    if not any((it["kind"], it.get("outcome")) == ("agent", "stuck") for it in below):
        return None
    failed = list(filter(has_failed, below))
    counts = Counter(map(signature_in, failed))
    worst = max(failed, key=lambda it: counts[signature_in(it)], default=None)
    return Link(worst, "kept failing") if worst else None


def _last_before(time: float, spans: Iterable[Fields]) -> Fields | None:
    return max((it for it in spans if end_of(it) <= time + _SAME_MOMENT), key=end_of, default=None)
