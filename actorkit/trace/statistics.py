"""Sums for each day, kept as the spans go by: reading them costs the same for any number."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import Any

from ..codec import Json
from ..durable import Subject
from .spans import CALLS, Fields

_BINS_FOR_EACH_E = 25
"""So a percentile is right to within 2%."""
_SHORTEST = 1e-6
_MOST_NAMES = 500
_COUNTED = ("turn", *CALLS, "attempt")
_OTHERS = "(others)"
_OUTSIDE = "(outside)"
_GENERATED = re.compile(r"(~\d+|-[0-9a-f]{12})(?=/|$)")


class Tally:
    __slots__ = ("bins", "errors", "tokens")

    def __init__(self) -> None:
        self.bins: dict[int, int] = {}
        self.errors = 0
        self.tokens = [0, 0, 0]

    def add_tokens(self, tokens: list[int]) -> None:
        self.tokens = [old + new for old, new in zip(self.tokens, tokens, strict=True)]

    def percentile(self, share: float) -> float | None:
        left = math.ceil(share * sum(self.bins.values()))
        for index in sorted(self.bins):
            if (left := left - self.bins[index]) <= 0:
                return _SHORTEST * math.exp((index + 0.5) / _BINS_FOR_EACH_E)
        return None


class Statistics:
    def __init__(self) -> None:
        self.tallies: dict[tuple[str, str], Tally] = {}
        """By "actor", "tool" or "model", and the name."""
        self.flows = Counter[tuple[str, ...]]()
        """By actor and tool."""
        self.failures = Counter[tuple[str, ...]]()
        """By kind, type of error, and place."""

    def count(self, spans: Iterable[Fields], families: Collection[str]) -> None:
        for span in spans:
            kind, path = span["kind"], span["path"]
            if kind not in _COUNTED or "recorded" in span or span["outcome"] == "suspended":
                continue
            actor = group_of(path, path.partition("/")[0] in families)
            place = actor if kind == "turn" else span["name"]
            if "failure" in span:
                _bump(
                    self.failures, (span["failure"], span["error"].partition(":")[0][:100], place)
                )
            if kind == "attempt":
                continue
            tally = self._tally("actor" if kind == "turn" else kind, place)
            index = int(_BINS_FOR_EACH_E * math.log(max(span["duration"] / _SHORTEST, 1)))
            tally.bins[index] = tally.bins.get(index, 0) + 1
            tally.errors += "failure" in span
            if kind in CALLS:
                _bump(self.flows, (actor, place))
            if "tokens" in span:
                tally.add_tokens(span["tokens"])
                self._tally("actor", actor).add_tokens(span["tokens"])

    def forget(self, subject: Subject) -> bool:
        """Remove the rows that name the subject's actors, and say whether there were any."""
        tallies = [key for key in self.tallies if key[0] == "actor" and subject.owns(key[1])]
        flows = [key for key in self.flows if subject.owns(key[0])]
        failures = [key for key in self.failures if subject.owns(key[2])]
        for actor in tallies:
            del self.tallies[actor]
        for counter, keys in ((self.flows, flows), (self.failures, failures)):
            for key in keys:
                del counter[key]
        return bool(tallies or flows or failures)

    def as_json(self) -> Json:
        tallies = self.tallies.items()
        return {
            "tallies": [[*key, [*it.bins.items()], it.errors, it.tokens] for key, it in tallies],
            "flows": [[*key, count] for key, count in self.flows.items()],
            "failures": [[*key, count] for key, count in self.failures.items()],
        }

    def merge(self, data: Json) -> None:
        for kind, name, bins, errors, tokens in data["tallies"]:
            tally = self._tally(kind, name)
            tally.errors += errors
            tally.add_tokens(tokens)
            for index, count in bins:
                tally.bins[index] = tally.bins.get(index, 0) + count
        for counter, rows in ((self.flows, data["flows"]), (self.failures, data["failures"])):
            for *key, count in rows:
                _bump(counter, tuple(key), count)

    def report(self) -> dict[str, list[dict[str, Any]]]:
        """The busiest first."""
        rows = [_row(*key, tally) for key, tally in self.tallies.items()]
        rows.sort(key=lambda row: -row["count"])
        failures = ("kind", "error", "place", "count")
        return {
            "actors": [row for row in rows if row["kind"] == "actor"],
            "tools": [row for row in rows if row["kind"] != "actor"],
            "flows": _named(self.flows, ("actor", "tool", "count")),
            "failures": _named(self.failures, failures),
        }

    def _tally(self, kind: str, name: str) -> Tally:
        if (tally := self.tallies.get((kind, name))) is None:
            name = name if len(self.tallies) < _MOST_NAMES else _OTHERS
            tally = self.tallies.setdefault((kind, name), Tally())
        return tally


@lru_cache(maxsize=1024)
def group_of(path: str, is_in_a_family: bool = False) -> str:
    """Members of one family count as one, as do children whose names were generated."""
    if is_in_a_family:
        path = re.sub(r"/[^/]+", "/*", path, count=1)
    return _GENERATED.sub("~*", path) if not re.fullmatch(r"(<\w*>)?", path) else _OUTSIDE


def _bump(counter: Counter[tuple[str, ...]], key: tuple[str, ...], count: int = 1) -> None:
    is_full = key not in counter and len(counter) >= _MOST_NAMES
    counter[(_OTHERS,) * len(key) if is_full else key] += count


def _named(counter: Counter[tuple[str, ...]], names: tuple[str, ...]) -> list[dict[str, Any]]:
    return [dict(zip(names, (*key, count), strict=True)) for key, count in counter.most_common()]


def _row(kind: str, name: str, tally: Tally) -> dict[str, Any]:
    read, written, cached = tally.tokens
    return {
        "kind": kind,
        "name": name,
        "count": sum(tally.bins.values()),
        "errors": tally.errors,
        **{f"p{percent}": tally.percentile(percent / 100) for percent in (50, 95, 99)},
        "input_tokens": read,
        "output_tokens": written,
        "cached_tokens": cached,
        "cache_hits": cached / read if read else None,
    }
