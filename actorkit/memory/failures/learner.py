"""Loads, updates and stores what an `Adaptive` tool has learnt in one system."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

import anyio
import attrs

from supervisors.utils import unwrap_single_error

from ...codec import dumps
from ...core import Runtime, current_origin, logger
from ...durable import Purger, Subject, records_of, signatures_in, storage_of
from ...store import Change, Record, kinds
from ...tools import classify
from ...trace import Masks, Recorder, error_text
from ...waitgraph import current_wait_node
from .patterns import Pattern, RemedyCounts, record_of, stored_pattern
from .remedies import REFUSED, Adaptation, AdaptationChange, AdaptationState, Remedy
from .signatures import signature_of

_MAX_PATTERNS = 100
_MAX_CAUSES = 10
_MAX_LEARNERS = 10_000


class Learner:
    def __init__(self, runtime: Runtime, name: str) -> None:
        self._runtime, self._name, self._records = runtime, name, records_of(runtime)
        self._lock = anyio.Lock(fast_acquire=True)
        self._state: AdaptationState | None = None
        self._patterns: dict[str, Pattern] = {}
        self._stored_json = ""
        self.generation = 0
        """Counts the remedies applied or undone. A call that began before the last is ignored."""

    async def state(self) -> AdaptationState:
        if self._state is None:
            data = (
                await self._records.get_json(kinds.FAILURES, kinds.HABITS, dumps(self._name)) or {}
            )
            with kinds.reading(self._name):
                data["changes"] = [Adaptation(**each) for each in data.get("changes", ())]
                self._state = self._state or AdaptationState(**data)
        return self._state

    async def count_failure(self, tool: str, error: Exception) -> Pattern:
        """Add a failure to its pattern. If the tool has too many patterns, drop the rarest."""
        if isinstance(recorder := self._runtime.interceptor, Recorder):
            await recorder.flusher.queue.settled()  # Masking would otherwise do this in one piece.
        root: BaseException = unwrap_single_error(error)
        for _ in range(_MAX_CAUSES):
            root = root.__cause__ or root
        signature, cause = (self._signature(tool, each) for each in (error, root))
        async with self._lock:
            pattern = await self._pattern(signature, classify(error).kind)
            pattern.count, pattern.last = pattern.count + 1, self._runtime.now()
            causes = Counter(pattern.causes) + Counter([cause])
            pattern.causes = dict(causes.most_common(_MAX_CAUSES))
            changes: list[Change] = [record_of(pattern)]
            if len(self._patterns) > _MAX_PATTERNS:
                rarest = min(
                    (it for it in self._patterns.values() if it is not pattern),
                    key=lambda it: (it.count, it.last),
                )
                changes.append(
                    kinds.delete_one(*record_of(self._patterns.pop(rarest.signature))[:3])
                )
            self._records.write_without_waiting(changes)
        return pattern

    async def observe(
        self,
        generation: int,
        pattern: Pattern | None,
        allowed: Collection[Remedy],
        others: list[str],
        *,
        is_refused: bool = False,
    ) -> None:
        """Record the outcome of a call, then apply, keep or undo a remedy if it is time to.

        `pattern` is None if the call succeeded or was refused.
        """
        state, now = await self.state(), self._runtime.now()
        if generation != self.generation:
            return
        state.record_call(REFUSED if is_refused else "" if pattern is None else pattern.signature)
        decision = state.evaluate(now)
        if decision is None and pattern is not None:
            decision = state.start_trial(pattern, allowed, others, now)
        if (data := dumps(attrs.asdict(state))) != self._stored_json:
            self._stored_json = data
            self._records.write_without_waiting(
                [
                    Record(
                        kinds.FAILURES,
                        kinds.HABITS,
                        dumps(self._name),
                        data,
                        expires=now + kinds.HABITS.seconds_kept(),
                    )
                ]
            )
        if decision is not None:
            self.generation += decision.outcome != "kept"
            await self._announce(decision)

    def forget(self, subject: Subject) -> None:
        """Drop cached data about a purged subject, or the next failure would store it again."""
        self._patterns = {
            signature: pattern
            for signature, pattern in self._patterns.items()
            if not subject.is_in_failure(signature, *pattern.causes)
        }
        if self._state and subject.is_in_failure(*signatures_in(attrs.asdict(self._state))):
            self._state, self._stored_json = AdaptationState(), ""
            self.generation += 1

    async def _announce(self, decision: AdaptationChange) -> None:
        adaptation = decision.adaptation
        target = f" to {adaptation.to}" if adaptation.to else ""
        detail = f"{adaptation.remedy}{target}; {decision.reason}"
        logger.info("%s: %s %r", self._name, decision.outcome, detail)
        self._runtime.events.emit(
            "adaptation",
            current_wait_node().name,
            name=self._name,
            outcome=decision.outcome,
            detail=detail,
            within=current_origin(),
        )
        async with self._lock:
            pattern = await self._pattern(adaptation.signature, adaptation.kind)
            tried, worked = pattern.remedies.get(adaptation.remedy, (0, 0))
            pattern.remedies[adaptation.remedy] = RemedyCounts(
                tried + (decision.outcome == "applied"), worked + (decision.outcome == "kept")
            )
            pattern.last = pattern.last or self._runtime.now()
            self._records.write_without_waiting([record_of(pattern)])

    async def _pattern(self, signature: str, kind: str) -> Pattern:
        if signature not in self._patterns:
            stored = await stored_pattern(self._records.session, signature)
            self._patterns[signature] = stored or Pattern(signature, kind)
        return self._patterns[signature]

    def _signature(self, tool: str, error: BaseException) -> str:
        interceptor = self._runtime.interceptor
        masks = (
            interceptor.masks
            if isinstance(interceptor, Recorder)
            else self._runtime.service(_masks_of)
        )
        return signature_of(tool, masks.text("error", error_text(error)))


def _masks_of(runtime: Runtime) -> Masks:
    return Masks(runtime.loop, None)


def _learners(runtime: Runtime) -> dict[str, Learner]:
    def forget(subject: Subject) -> None:
        for learner in learners.values():
            learner.forget(subject)

    learners: dict[str, Learner] = {}
    if (storage := storage_of(runtime)) is not None:
        storage.runtime.service(Purger).listeners.append(forget)
    return learners


def learner_of(runtime: Runtime, name: str) -> Learner:
    learners = runtime.service(_learners)
    # Inserting the learner again keeps the dict in order of last use.
    learners[name] = learners.pop(name) if name in learners else Learner(runtime, name)
    if len(learners) > _MAX_LEARNERS:
        del learners[next(iter(learners))]
    return learners[name]
