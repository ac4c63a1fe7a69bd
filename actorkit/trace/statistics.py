"""Daily statistics of times, errors, tokens and cost.

They are updated as spans are written, so the cost of reading them does not depend on the number of
spans.
"""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from decimal import Context, Decimal
from functools import lru_cache

import attrs

from ..codec import Json
from ..durable import Subject
from .spans import CALLS, SpanFields

_BINS_PER_LOG_UNIT = 25
"""Durations are counted in logarithmic bins. This many make a percentile accurate to within 2%."""
_SHORTEST = 1e-6
_MAX_NAMES = 500
_COUNTED = ("turn", *CALLS, "attempt")
_OTHERS = "(others)"
_OUTSIDE = "(outside)"
# Without a context of its own, this would set a context variable that each message must carry.
_NO_COST = Decimal(0, Context())
_GENERATED = re.compile(r"(~\d+|-[0-9a-f]{12})(?=/|$)")


@attrs.define
class CallStatistics:
    bins: dict[int, int] = attrs.Factory(dict)
    errors: int = 0
    tokens: list[int] = attrs.Factory(lambda: [0, 0, 0])
    cost: Decimal | None = _NO_COST
    """None if any of the tokens had an unknown price."""

    def add_usage(self, tokens: list[int], cost: str | None) -> None:
        if any(tokens):
            self.tokens = [old + new for old, new in zip(self.tokens, tokens, strict=True)]
            self.cost = None if cost is None or self.cost is None else self.cost + Decimal(cost)

    def add_durations(self, durations: list[float]) -> None:
        for duration, count in Counter(durations).items():
            index = int(_BINS_PER_LOG_UNIT * math.log(max(duration / _SHORTEST, 1)))
            self.bins[index] = self.bins.get(index, 0) + count

    def percentile(self, share: float) -> float | None:
        left = math.ceil(share * sum(self.bins.values()))
        for index in sorted(self.bins):
            if (left := left - self.bins[index]) <= 0:
                return _SHORTEST * math.exp((index + 0.5) / _BINS_PER_LOG_UNIT)
        return None


@attrs.define
class Statistics:
    entries: dict[tuple[str, str], CallStatistics] = attrs.Factory(dict)
    """The key is a kind ("actor", "tool" or "model") and a name."""
    flows: Counter[tuple[str, ...]] = attrs.Factory(Counter)
    """The number of calls, by actor and tool."""
    failures: Counter[tuple[str, ...]] = attrs.Factory(Counter)
    """The number of failures, by kind of failure, type of error, and actor or tool."""

    def count(self, spans: Iterable[SpanFields], families: Collection[str]) -> None:
        alike: defaultdict[tuple[str, str, str], list[SpanFields]] = defaultdict(list)
        for span in spans:
            kind = span["kind"]
            if kind in _COUNTED and "recorded" not in span and span["outcome"] != "suspended":
                alike[kind, span["path"], span["name"]].append(span)
        for (kind, path, name), own in alike.items():
            actor = group_of(path, path.partition("/")[0] in families)
            self._count_alike(kind, actor, actor if kind == "turn" else name, own)

    def _count_alike(self, kind: str, actor: str, place: str, spans: list[SpanFields]) -> None:
        """Count the spans of one kind and name that one actor made."""
        failed = [span for span in spans if "failure" in span]
        for span in failed:
            error = span["error"].partition(":")[0][:100]
            _increment(self.failures, (span["failure"], error, place))
        if kind == "attempt":
            return
        entry = self._entry("actor" if kind == "turn" else kind, place)
        entry.add_durations([span["duration"] for span in spans])
        entry.errors += len(failed)
        if kind in CALLS:
            _increment(self.flows, (actor, place), len(spans))
        for span in spans:
            if "tokens" in span:
                entry.add_usage(span["tokens"], span.get("cost"))
                self._entry("actor", actor).add_usage(span["tokens"], span.get("cost"))

    def forget(self, subject: Subject) -> bool:
        """Remove the rows that name the subject's actors, and say whether there were any."""
        rows_before = len(self.entries) + len(self.flows) + len(self.failures)
        self.entries = {
            (kind, name): entry
            for (kind, name), entry in self.entries.items()
            if not (kind == "actor" and subject.owns(name))
        }
        self.flows = Counter(
            {key: count for key, count in self.flows.items() if not subject.owns(key[0])}
        )
        self.failures = Counter(
            {key: count for key, count in self.failures.items() if not subject.owns(key[2])}
        )
        return len(self.entries) + len(self.flows) + len(self.failures) < rows_before

    def as_json(self) -> Json:
        entries = self.entries.items()
        return {
            "tallies": [[*key, [*it.bins.items()], it.errors, it.tokens] for key, it in entries],
            "costs": [
                [*key, str(it.cost)]
                for key, it in entries
                if it.cost is not None and any(it.tokens)
            ],
            "flows": [[*key, count] for key, count in self.flows.items()],
            "failures": [[*key, count] for key, count in self.failures.items()],
        }

    def merge(self, data: Json) -> None:
        costs = {(kind, name): cost for kind, name, cost in data.get("costs", ())}
        for kind, name, bins, errors, tokens in data["tallies"]:
            entry = self._entry(kind, name)
            entry.errors += errors
            entry.add_usage(tokens, costs.get((kind, name)))
            for index, count in bins:
                entry.bins[index] = entry.bins.get(index, 0) + count
        for counter, rows in ((self.flows, data["flows"]), (self.failures, data["failures"])):
            for *key, count in rows:
                _increment(counter, tuple(key), count)

    def report(self) -> dict[str, list[dict[str, Json]]]:
        """Return the statistics as rows, with the highest count first."""
        rows = [_row(*key, entry) for key, entry in self.entries.items()]
        rows.sort(key=lambda row: -row["count"])
        return {
            "actors": [row for row in rows if row["kind"] == "actor"],
            "tools": [row for row in rows if row["kind"] != "actor"],
            "flows": _counter_rows(self.flows, ("actor", "tool", "count")),
            "failures": _counter_rows(self.failures, ("kind", "error", "place", "count")),
        }

    def _entry(self, kind: str, name: str) -> CallStatistics:
        if (entry := self.entries.get((kind, name))) is None:
            name = name if len(self.entries) < _MAX_NAMES else _OTHERS
            entry = self.entries.setdefault((kind, name), CallStatistics())
        return entry


@lru_cache(maxsize=1024)
def group_of(path: str, is_in_a_family: bool = False) -> str:
    """Return the name under which an actor is counted.

    The members of a family share one name. So do children whose names were generated.
    """
    if is_in_a_family:
        path = re.sub(r"/[^/]+", "/*", path, count=1)
    return _GENERATED.sub("~*", path) if not re.fullmatch(r"(<\w*>)?", path) else _OUTSIDE


def without_generated_part(name: str) -> str:
    """Return "researcher" for a generated name such as "researcher-1c111cbaa23c"."""
    return _GENERATED.sub("", name)


def _increment(counter: Counter[tuple[str, ...]], key: tuple[str, ...], count: int = 1) -> None:
    is_full = key not in counter and len(counter) >= _MAX_NAMES
    counter[(_OTHERS,) * len(key) if is_full else key] += count


def _counter_rows(
    counter: Counter[tuple[str, ...]], names: tuple[str, ...]
) -> list[dict[str, Json]]:
    return [dict(zip(names, (*key, count), strict=True)) for key, count in counter.most_common()]


def _row(kind: str, name: str, entry: CallStatistics) -> dict[str, Json]:
    read, written, cached = entry.tokens
    return {
        "kind": kind,
        "name": name,
        "count": sum(entry.bins.values()),
        "errors": entry.errors,
        **{f"p{percent}": entry.percentile(percent / 100) for percent in (50, 95, 99)},
        "input_tokens": read,
        "output_tokens": written,
        "cached_tokens": cached,
        "cache_hits": cached / read if read else None,
        "cost": None if entry.cost is None else float(entry.cost),
    }
