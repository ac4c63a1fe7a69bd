"""Stores what each stage of a durable pipeline has done, so that a later run does not repeat it."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from ..base import DataError, StoreError
from ..codec import Json, chunk_type, fingerprint, result_type
from ..core import logger
from ..store import Record, kinds
from .results import Done, Failed, Result
from .stage import Lineage, Packet, Stage
from .stored_results import StoredResults, declared_type


class StoredStage:
    """A stage is identified by its name, and by how many earlier stages have that name."""

    def __init__(self, results: StoredResults, stages: Sequence[Stage], position: int) -> None:
        self.results, stage = results, stages[position]
        self._name = stage.name
        namesakes = sum(each.name == stage.name for each in stages[:position])
        self.id = fingerprint(stage.name, stage.kind, stage.name, namesakes).digest[:12]
        self._is_final = results.has_final_results and position == len(stages) - 1
        types = {"then": result_type, "flat_map": chunk_type}
        self._type = declared_type(types[stage.kind], stage) if stage.kind in types else bool
        self._title = f"{results.path}: a value of the stage {stage.name}"
        self._has_warned = False

    async def read(self, lineage: Lineage) -> dict[str, Json] | None:
        if lineage.is_new:
            return None
        results = self.results
        record = await results.storage.get(results.path, kinds.STAGE, lineage.key)
        data: dict[str, Json] | None = results.data_of(record)
        return None if data is None or ("error" in data and results.retry_failed) else data

    async def result_at(self, lineage: Lineage, item: object) -> Result | None:
        """Return the stored result, or None if there is none that the current code can read."""
        if self._is_final or (data := await self.read(lineage)) is None:
            return None
        if "error" in data:
            return self.results.failure_from(item, data)
        with suppress(DataError):
            return Done(
                item, self.results.storage.codec.decode(data["value"], self._type, self._title)
            )
        return None

    def record_of(self, lineage: Lineage, value: object) -> Record | None:
        try:
            data = self.results.storage.codec.encode(value, self._type, self._title)
        except DataError as error:
            if not self._has_warned:
                logger.warning("%s. So the stage runs again if the pipeline is resumed", error)
            self._has_warned = True
            return None
        return self.results.record(kinds.STAGE, lineage, {"value": data})

    async def save_result(self, lineage: Lineage, result: Result) -> None:
        results = self.results
        if isinstance(result, Done):
            if not self._is_final and (record := self.record_of(lineage, result.value)):
                await results.write([record])
        elif not (results.has_final_results or isinstance(result.error, StoreError)):
            await results.write(
                [results.record(kinds.STAGE, lineage, results.failure_fields(result))]
            )

    async def save_if_final(self, packet: Packet) -> None:
        if self._is_final and packet.lineage is not None and (result := packet.result()):
            packet.set_result(await self.results.save_final(packet.lineage, result, self._name))

    async def save_batch(self, members: Sequence[Lineage | None]) -> Lineage:
        """Record each value's place in the batch at once, and return the batch's lineage."""
        results = self.results
        root = f"batch/{results.storage.new_key()}"
        places = (
            {"batch": root, "position": it, "size": len(members)} for it in range(len(members))
        )
        await results.write(
            [
                results.record(kinds.STAGE, lineage.below(self.id), place)
                for lineage, place in zip(members, places, strict=True)
                if lineage is not None
            ]
        )
        return Lineage(root, root, True, {})

    async def membership_of(self, lineage: Lineage) -> tuple[Lineage, int, int] | None:
        """Return a value's recorded batch, its position in the batch, and the batch's size."""
        if (data := await self.read(lineage.below(self.id))) is None:
            return None
        return Lineage(data["batch"], data["batch"], False, {}), data["position"], data["size"]


class FanOut:
    """The records of one call of a `flat_map` stage: one for each value, and one for the end.

    If the call was cut off, it is made again, and as many values are skipped as were recorded.
    """

    def __init__(self, stage: StoredStage, lineage: Lineage) -> None:
        self._stage, self._results, self._lineage = stage, stage.results, lineage.below(stage.id)
        self.is_complete = False
        self._recorded = self._produced = 0
        self._is_saved = False

    def _place(self, number: int) -> Lineage:
        return self._lineage.below(str(number))

    async def next_recorded(self, item: object) -> tuple[Result, Lineage | None] | None:
        if self.is_complete:
            return None
        place = self._place(self._recorded)
        if (result := await self._stage.result_at(place, item)) is not None:
            self._recorded += 1
            return result, place
        end = await self._stage.read(self._lineage)
        self.is_complete = end is not None and end["count"] == self._recorded
        if end is not None and self.is_complete and "error" in end:
            return self._results.failure_from(item, end), None
        return None

    async def save_all(self, values: list[object]) -> list[object]:
        """Record a whole collection at once, because its order may differ in another call."""
        numbered = [*enumerate(values)][self._recorded :]
        records = (self._stage.record_of(self._place(number), value) for number, value in numbered)
        await self._results.write([*filter(None, records), self._end(len(values), None)])
        self._is_saved = True
        return values

    async def save_next(self, value: object) -> Lineage | None:
        """Return the value's lineage, or None if the value has already come from its record."""
        place, self._produced = self._place(self._produced), self._produced + 1
        if self._produced <= self._recorded:
            return None
        if not self._is_saved and (record := self._stage.record_of(place, value)):
            await self._results.write([record])
        return place

    async def save_end(self, failure: Failed[object] | None) -> None:
        if not self._is_saved:
            await self._results.write([self._end(max(self._produced, self._recorded), failure)])

    def _end(self, count: int, failure: Failed[object] | None) -> Record:
        fields = {} if failure is None else self._results.failure_fields(failure)
        return self._results.record(kinds.STAGE, self._lineage, {"count": count, **fields})
