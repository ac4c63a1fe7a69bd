"""Decides which remedies an `Adaptive` tool uses.

A failure that recurs puts one remedy on trial. The remedy is kept only if the failure becomes
rarer. This module does no I/O. The fields of its attrs classes are stored.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Literal, NamedTuple

import attrs

from ...store import DAY
from .patterns import Pattern

Remedy = Literal["timeout", "retry", "reorder", "validate", "approve"]

_WINDOW = 20
"""The number of calls over which a failure rate is measured, before and after an adaptation."""
_MIN_OCCURRENCES = 3
REFUSED = "refused"
_MAX_RECENT_CALLS = 100
_MAX_EXTRA_REFUSALS = 0.25
_REMEDIES_BY_KIND: dict[str, tuple[Remedy, ...]] = {
    "timeout": ("timeout", "reorder", "retry"),
    "service": ("reorder", "retry"),
    "rate_limit": ("retry", "reorder"),
    "invalid_input": ("validate", "approve"),
    "permission": ("reorder", "approve"),
    "logic": ("validate", "reorder", "approve"),
}


@attrs.define
class Adaptation:
    """A remedy that is in use.

    Attributes:
        signature, kind: The failure pattern that the remedy is meant to fix.
        rate: The share of calls that failed with this pattern before the remedy was applied.
        rate_of_all: The share of calls that failed in any way before the remedy was applied.
        to: For "reorder", the name of the alternative that goes first.
        is_kept: Whether the remedy has passed its trial.
    """

    remedy: Remedy
    signature: str
    kind: str
    rate: float
    rate_of_all: float
    to: str = ""
    is_kept: bool = False


class AdaptationChange(NamedTuple):
    outcome: Literal["applied", "kept", "undone"]
    adaptation: Adaptation
    reason: str


@attrs.define
class AdaptationState:
    """What one tool has learnt.

    Attributes:
        changes: The adaptations in use. Only the last adaptation can be on trial.
        recent: One item for each call since an adaptation was last applied or undone. The item is
            the signature of the call's failure, `REFUSED`, or an empty string for a success.
        resting: For each remedy that did not help with a kind of failure, the time after which it
            may be tried again.
    """

    changes: list[Adaptation] = attrs.Factory(list)
    recent: list[str] = attrs.Factory(list)
    resting: dict[str, float] = attrs.Factory(dict)

    def record_call(self, signature: str) -> None:
        self.recent = [*self.recent, signature][-_MAX_RECENT_CALLS:]

    def evaluate(self, now: float) -> AdaptationChange | None:
        """Keep or undo an adaptation, if the recent calls are enough to decide.

        An adaptation passes its trial if it halves the rate of its pattern and the rate of all
        failures falls too. A kept adaptation is undone if its pattern comes back.
        """
        recent = self.recent[-_WINDOW:]
        refusals = recent.count(REFUSED)
        failures = sum(map(bool, recent)) - refusals
        for adaptation in reversed(self.changes):
            count = recent.count(adaptation.signature)
            reason = f"{count} of {len(recent)} calls, against {adaptation.rate:.0%} before"
            reason += f", and {failures} failed in all: {adaptation.signature}"
            if adaptation.is_kept:
                is_bad = count >= max(min(adaptation.rate, 0.5) * _WINDOW, _MIN_OCCURRENCES)
            else:
                is_bad = (
                    count > adaptation.rate * _WINDOW / 2
                    or failures >= adaptation.rate_of_all * _WINDOW
                )
            if adaptation.remedy in ("validate", "approve"):
                # A check that also refuses the good calls does not help.
                too_many = min(adaptation.rate + _MAX_EXTRA_REFUSALS, 0.9) * _WINDOW < refusals
                is_bad = is_bad or (too_many and adaptation.rate < 1) or refusals == _WINDOW
                reason += f"; {refusals} were refused"
            if is_bad:
                self.changes.remove(adaptation)
                self.resting = {name: until for name, until in self.resting.items() if until > now}
                self.resting[f"{adaptation.remedy} {adaptation.kind} {adaptation.to}"] = now + DAY
                self.recent = []
                return AdaptationChange("undone", adaptation, reason)
            if not adaptation.is_kept:
                adaptation.is_kept = len(self.recent) == _WINDOW
                return AdaptationChange("kept", adaptation, reason) if adaptation.is_kept else None
        return None

    def start_trial(
        self, pattern: Pattern, allowed: Collection[Remedy], others: list[str], now: float
    ) -> AdaptationChange | None:
        """Put a remedy on trial if `pattern` recurs. `others` are the tools after the first."""
        count, calls = self.recent.count(pattern.signature), len(self.recent)
        if self.recent[-_WINDOW:].count(pattern.signature) < _MIN_OCCURRENCES or not all(
            each.is_kept for each in self.changes
        ):
            return None
        in_use = {
            (each.remedy, each.kind if each.remedy == "retry" else "") for each in self.changes
        }
        choices = [
            (remedy, to)
            for remedy in _REMEDIES_BY_KIND[pattern.kind]
            for to in (others if remedy == "reorder" else [""])
            if remedy in allowed
            and (to or (remedy, pattern.kind if remedy == "retry" else "") not in in_use)
            and self.resting.get(f"{remedy} {pattern.kind} {to}", 0) <= now
        ]
        # A trial would see a rare failure too seldom to distinguish a remedy from luck.
        if not choices or count * _WINDOW < _MIN_OCCURRENCES * calls:
            return None
        remedy, to = max(
            choices,
            key=lambda it: _estimated_success(pattern, it[0]),
        )
        failures = sum(each not in ("", REFUSED) for each in self.recent)
        adaptation = Adaptation(
            remedy, pattern.signature, pattern.kind, count / calls, failures / calls, to
        )
        self.changes = [it for it in self.changes if not to or it.to != to] + [adaptation]
        self.recent = []
        return AdaptationChange(
            "applied", adaptation, f"{count} of {calls} calls: {pattern.signature}"
        )


def _estimated_success(pattern: Pattern, remedy: Remedy) -> float:
    tried, worked = pattern.remedies.get(remedy, (0, 0))
    return (worked + 1) / (tried + 2)
