"""Stores scratchpads for replays, each as the `state` of a turn's span.

A large scratchpad is stored in the background, a slice at a time, so that the event loop runs on.
Its span gets the key of a record at once, and that record follows when it is ready. The slices are
read from a snapshot, so the actor can take further turns meanwhile.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Generator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import anyio
import attrs

from ..codec import MAX_JSON_BYTES, TypeHint, dumps, is_larger, is_larger_in_slices
from ..core import Runtime
from ..store import kinds
from ..values import snapshot
from . import keys
from .batches import SpanBatcher
from .masks import Masks
from .pieces import PiecewiseEncoder
from .spans import SpanFields
from .values import (
    CODEC,
    SUMMARY,
    LostValue,
    brief,
    encode_exactly,
    preview,
    reason_for_size,
    secret_fields,
)

_TITLE = "the scratchpad"
_LARGEST_STORED_AT_ONCE = 10_000
_BYTES_IN_A_SLICE = 4000
_MAX_PENDING = 1000
"""If this many scratchpads are waiting, the turn that adds another first finishes the oldest."""

_Slices = Generator[None, None, str | LostValue]


@attrs.define(eq=False, weakref_slot=False)
class StoredState:
    size: int | None
    """The number of bytes stored. It is None if the scratchpad is pending or could not be kept."""
    is_pending: bool = False


class _Job(NamedTuple):
    state: StoredState
    span: SpanFields
    first_serial: int
    slices: _Slices
    finished: anyio.Event
    scrubbers: tuple[object, ...]
    """These are kept alive, because the loop forgets the secrets of a semaphore that is freed."""


class StateWriter:
    """It is a `Drainable`, so a closing system finishes the large scratchpads in slices too."""

    def __init__(self, runtime: Runtime, batches: SpanBatcher, masks: Masks, largest: int) -> None:
        self._runtime, self._batches, self._masks, self._largest = runtime, batches, masks, largest
        self._jobs: deque[_Job] = deque()
        self._is_running = False
        runtime.drainables.append(self)

    def store(
        self, span: SpanFields, first_serial: int, scratchpad: object, hint: TypeHint
    ) -> StoredState:
        """`first_serial` is the serial of the message that began the span's run."""
        if self._largest <= _LARGEST_STORED_AT_ONCE or not _is_large(scratchpad):
            write = partial(CODEC.encode, scratchpad, hint, _TITLE)
            data = encode_exactly(scratchpad, write, self._largest)
            size = self._batches.store_value(span, "state", data)
            return StoredState(None if isinstance(data, LostValue) else size)
        while len(self._jobs) >= _MAX_PENDING:
            self._do_a_slice()
        # The masks must learn the secrets now, because the turn may repeat them.
        with suppress(Exception):  # The job will report a value that cannot be read.
            for field, secret in secret_fields(scratchpad):
                self._masks.text(field, secret)
        summary = brief(self._masks.json("state", preview(scratchpad)))
        span["state"] = {SUMMARY: summary, "key": _key_of(span)}
        state = StoredState(None, is_pending=True)
        slices = self._text_of(snapshot(scratchpad), hint)
        scrubbers = tuple(self._runtime.loop.scrubbers)
        self._jobs.append(_Job(state, span, first_serial, slices, anyio.Event(), scrubbers))
        if not self._is_running:
            self._is_running = True
            self._runtime.start_soon(self._run)
        return state

    def has_pending_work(self, last_serial: int) -> bool:
        return any(job.first_serial <= last_serial for job in self._jobs)

    async def changed(self) -> None:
        """Wait until the scratchpads that were given so far have been added to a batch."""
        if self._jobs:
            await self._jobs[-1].finished.wait()

    def finish_now(self) -> None:
        while self._jobs:
            self._do_a_slice()

    async def _run(self) -> None:
        while self._jobs:
            self._do_a_slice()
            await self._runtime.loop.checkpoint()
        self._is_running = False

    def _do_a_slice(self) -> None:
        try:
            next(self._jobs[0].slices)
        except StopIteration as end:
            self._finish(self._jobs.popleft(), end.value)

    def _finish(self, job: _Job, text: str | LostValue) -> None:
        job.state.is_pending = False
        job.finished.set()
        if self._batches.is_dropped(job.span):
            return
        if isinstance(text, LostValue):
            text = dumps({SUMMARY: text.preview, "lost": self._masks.text("", text.reason)})
        else:
            job.state.size = len(text)
        self._batches.put_text(kinds.TRACE_VALUE, _key_of(job.span), text)
        self._batches.write_if_full()

    def _text_of(self, scratchpad: object, hint: TypeHint) -> _Slices:
        """Return the scratchpad as masked JSON text. Yield after each slice of the work."""
        try:
            if (yield from is_larger_in_slices(scratchpad, min(self._largest, MAX_JSON_BYTES))):
                return LostValue(None, reason_for_size(self._largest))
            pieces, size = [], 0
            for piece in PiecewiseEncoder(self._masks, _TITLE).pieces("state", scratchpad, hint):
                pieces.append(piece)
                if not piece or (size := size + len(piece)) > _BYTES_IN_A_SLICE:
                    size = 0
                    yield
            return "".join(pieces)
        except Exception as error:
            return LostValue(None, str(error))


def _is_large(scratchpad: object) -> bool:
    # A value that cannot be measured cannot be encoded either, and `encode_exactly` will say why.
    with suppress(Exception):
        return is_larger(scratchpad, _LARGEST_STORED_AT_ONCE)
    return False


def _key_of(span: SpanFields) -> str:
    return keys.key_of_value(span["run"], span["id"], "state")
