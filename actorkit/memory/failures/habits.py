"""Which remedies one adaptive tool uses: each is tried, and kept only if it helps."""

from __future__ import annotations

from collections.abc import Collection
from typing import Literal, NamedTuple

import attrs

from ...store import DAY
from .patterns import Pattern, Tally

Remedy = Literal["timeout", "retry", "reorder", "validate", "approve"]

WINDOW = 20
"""How many calls a pattern's rate is taken over, before a change and after it."""
RECURS = 3
REFUSED = "refused"
_REMEMBERED = 100
_MORE_REFUSALS = 0.25
_REST = DAY
_BY_KIND: dict[str, tuple[Remedy, ...]] = {
    "timeout": ("timeout", "reorder", "retry"),
    "service": ("reorder", "retry"),
    "rate_limit": ("retry", "reorder"),
    "invalid_input": ("validate", "approve"),
    "permission": ("reorder", "approve"),
    "logic": ("validate", "reorder", "approve"),
}


@attrs.define
class Change:
    remedy: Remedy
    signature: str
    kind: str
    rate: float
    """Of its pattern, before."""
    rate_of_all: float
    to: str = ""
    """The alternative that goes first."""
    is_kept: bool = False


class News(NamedTuple):
    outcome: Literal["applied", "kept", "undone"]
    change: Change
    reason: str


@attrs.define
class Habits:
    changes: list[Change] = attrs.Factory(list)
    """At most the last is on trial."""
    recent: list[str] = attrs.Factory(list)
    """Since the last change: the signature of each call's failure, or nothing."""
    resting: dict[str, float] = attrs.Factory(dict)
    """Until when a remedy that has not helped is not tried again for the same kind of failure."""

    def note(self, signature: str) -> None:
        self.recent = [*self.recent, signature][-_REMEMBERED:]

    def verdict(self, now: float) -> News | None:
        """A change helps if it halves its pattern's rate, and others do not make up for that."""
        recent = self.recent[-WINDOW:]
        refusals = recent.count(REFUSED)
        failures = sum(map(bool, recent)) - refusals
        for change in reversed(self.changes):
            count = recent.count(change.signature)
            facts = f"{count} of {len(recent)} calls, against {change.rate:.0%} before"
            facts += f", and {failures} failed in all: {change.signature}"
            if change.is_kept:
                is_bad = count >= max(min(change.rate, 0.5) * WINDOW, RECURS)
            else:
                is_bad = count > change.rate * WINDOW / 2 or failures >= change.rate_of_all * WINDOW
            if change.remedy in ("validate", "approve"):
                # Refusing the good calls too is no help.
                too_many = min(change.rate + _MORE_REFUSALS, 0.9) * WINDOW < refusals
                is_bad = is_bad or (too_many and change.rate < 1) or refusals == WINDOW
                facts += f"; {refusals} were refused"
            if is_bad:
                self.changes.remove(change)
                self.resting = {name: until for name, until in self.resting.items() if until > now}
                self.resting[f"{change.remedy} {change.kind} {change.to}"] = now + _REST
                self.recent = []
                return News("undone", change, facts)
            if not change.is_kept:
                change.is_kept = len(self.recent) == WINDOW
                return News("kept", change, facts) if change.is_kept else None
        return None

    def try_something(
        self, pattern: Pattern, allowed: Collection[Remedy], others: list[str], now: float
    ) -> News | None:
        """`others` are the alternatives that do not go first."""
        count, calls = self.recent.count(pattern.signature), len(self.recent)
        if self.recent[-WINDOW:].count(pattern.signature) < RECURS or not all(
            each.is_kept for each in self.changes
        ):
            return None
        in_use = {
            (each.remedy, each.kind if each.remedy == "retry" else "") for each in self.changes
        }
        choices = [
            (remedy, to)
            for remedy in _BY_KIND[pattern.kind]
            for to in (others if remedy == "reorder" else [""])
            if remedy in allowed
            and (to or (remedy, pattern.kind if remedy == "retry" else "") not in in_use)
            and self.resting.get(f"{remedy} {pattern.kind} {to}", 0) <= now
        ]
        # Of a rare failure, a trial would see too few to tell a remedy from luck.
        if not choices or count * WINDOW < RECURS * calls:
            return None
        remedy, to = max(
            choices, key=lambda it: _promise_of(pattern.remedies.get(it[0], Tally(0, 0)))
        )
        rates = count / calls, sum(each not in ("", REFUSED) for each in self.recent) / calls
        earlier = [it for it in self.changes if not to or it.to != to]
        self.changes = [
            *earlier,
            change := Change(remedy, pattern.signature, pattern.kind, *rates, to),
        ]
        self.recent = []
        return News("applied", change, f"{count} of {calls} calls: {pattern.signature}")


def _promise_of(tally: Tally) -> float:
    return (tally.worked + 1) / (tally.tried + 2)
