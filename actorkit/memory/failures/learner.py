"""One adaptive tool's habits and patterns, in one system and its store."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

import anyio
import attrs

from supervisors.utils import unwrap_single_error

from ...codec import dumps
from ...core import Runtime, current_origin, logger
from ...durable import Purger, Subject, records_of, signatures_in, storage_of
from ...store import Change as StoreChange, Record, kinds
from ...tools import classify
from ...trace import Masks, Recorder, error_text
from ...waitgraph import current_wait_node
from .habits import REFUSED, Change, Habits, News, Remedy
from .patterns import Pattern, Tally, record_of, stored_pattern
from .signatures import signature_of

_MOST_PATTERNS = 100
_MOST_CAUSES = 10
_MOST_LEARNERS = 10_000


class Learner:
    def __init__(self, runtime: Runtime, name: str) -> None:
        self._runtime, self._name, self._records = runtime, name, records_of(runtime)
        self._lock = anyio.Lock(fast_acquire=True)
        self._habits: Habits | None = None
        self._patterns: dict[str, Pattern] = {}
        self._written = ""
        self.era = 0
        """Counts the changes. A call that began before one says nothing about it."""

    async def habits(self) -> Habits:
        if self._habits is None:
            data = (
                await self._records.get_json(kinds.FAILURES, kinds.HABITS, dumps(self._name)) or {}
            )
            with kinds.reading(self._name):
                data["changes"] = [Change(**each) for each in data.get("changes", ())]
                self._habits = self._habits or Habits(**data)
        return self._habits

    async def count(self, tool: str, error: Exception) -> Pattern:
        """Of a tool's patterns, only the latest are kept."""
        first: BaseException = unwrap_single_error(error)
        for _ in range(_MOST_CAUSES):
            first = first.__cause__ or first
        signature, cause = (self._signature(tool, each) for each in (error, first))
        async with self._lock:
            pattern = await self._pattern(signature, classify(error).kind)
            pattern.count, pattern.last = pattern.count + 1, self._runtime.now()
            causes = Counter(pattern.causes) + Counter([cause])
            pattern.causes = dict(causes.most_common(_MOST_CAUSES))
            changes: list[StoreChange] = [record_of(pattern)]
            if len(self._patterns) > _MOST_PATTERNS:
                rarest = min(
                    (it for it in self._patterns.values() if it is not pattern),
                    key=lambda it: (it.count, it.last),
                )
                changes.append(
                    kinds.delete_one(*record_of(self._patterns.pop(rarest.signature))[:3])
                )
            self._records.leave(changes)
        return pattern

    async def observe(
        self,
        era: int,
        pattern: Pattern | None,
        allowed: Collection[Remedy],
        others: list[str],
        *,
        is_refused: bool = False,
    ) -> None:
        habits, now = await self.habits(), self._runtime.now()
        if era != self.era:
            return
        habits.note(REFUSED if is_refused else "" if pattern is None else pattern.signature)
        news = habits.verdict(now)
        if news is None and pattern is not None:
            news = habits.try_something(pattern, allowed, others, now)
        if (data := dumps(attrs.asdict(habits))) != self._written:
            self._written = data
            self._records.leave(
                [
                    Record(
                        kinds.FAILURES,
                        kinds.HABITS,
                        dumps(self._name),
                        data,
                        None,
                        now + kinds.HABITS.seconds_kept(),
                    )
                ]
            )
        if news is not None:
            self.era += news.outcome != "kept"
            await self._announce(news)

    def forget(self, subject: Subject) -> None:
        """Otherwise the next failure would store again what a purge deletes."""
        self._patterns = {
            signature: pattern
            for signature, pattern in self._patterns.items()
            if not subject.is_in_failure(signature, *pattern.causes)
        }
        if self._habits and subject.is_in_failure(*signatures_in(attrs.asdict(self._habits))):
            self._habits, self._written = Habits(), ""
            self.era += 1

    async def _announce(self, news: News) -> None:
        change = news.change
        detail = f"{change.remedy}{f' to {change.to}' if change.to else ''}; {news.reason}"
        logger.info("%s: %s %r", self._name, news.outcome, detail)
        path, within = current_wait_node().name, current_origin()
        self._runtime.events.emit(
            "adaptation", path, name=self._name, outcome=news.outcome, detail=detail, within=within
        )
        async with self._lock:
            pattern = await self._pattern(change.signature, change.kind)
            tried, worked = pattern.remedies.get(change.remedy, (0, 0))
            tally = Tally(tried + (news.outcome == "applied"), worked + (news.outcome == "kept"))
            pattern.remedies[change.remedy], pattern.last = (
                tally,
                pattern.last or self._runtime.now(),
            )
            self._records.leave([record_of(pattern)])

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
    learners[name] = learners.pop(name) if name in learners else Learner(runtime, name)
    if len(learners) > _MOST_LEARNERS:
        del learners[next(iter(learners))]
    return learners[name]
