"""A span that has begun and has not ended.

If a span is still open when a batch is written, it is stored as "running". This makes a hang
visible in the trace.
"""

from __future__ import annotations

import attrs

from ..codec import Json, dumps
from ..store import kinds
from . import keys
from .batches import SpanBatcher
from .spans import SpanFields
from .value_writer import LargeValue
from .values import LostValue, untagged

_FIELDS_OF_THE_END = ("duration", "failure", "output")


@attrs.define(eq=False, repr=False, weakref_slot=False)
class OpenSpan:
    span: SpanFields
    began: float
    input: Json | LostValue | LargeValue
    """It is masked as late as possible: a semaphore may later lend a value that it contains."""
    summary: Json = None
    turn: OpenSpan | None = None
    parent: OpenSpan | None = None
    """The enclosing call, if this call is made inside another call."""
    notes: dict[str, list[Json]] | None = None
    is_written: bool = False
    """Whether it has been written as "running", or is in the work queue for that."""

    def write(self, batches: SpanBatcher) -> None:
        """Write the span as "running", even if it has ended while this call was in the work queue.

        Its end is further back in the queue, and a reader may not be waiting for that.
        """
        if batches.is_dropped(self.span):
            return
        span = {name: it for name, it in self.span.items() if name not in _FIELDS_OF_THE_END}
        batches.put_unfinished(*self._kind_and_key(), span | {"outcome": "running"})
        if span["kind"] == "wait" and "outcome" not in self.span:
            self.add_to_wait_list(batches)

    def delete(self, batches: SpanBatcher) -> None:
        batches.delete(*self._kind_and_key())

    def add_to_wait_list(self, batches: SpanBatcher) -> None:
        if not batches.is_dropped(self.span):
            batches.put(kinds.TRACE_WAITING, self._wait_key(), self.span)

    def remove_from_wait_list(self, batches: SpanBatcher) -> None:
        batches.delete(kinds.TRACE_WAITING, self._wait_key())

    def _kind_and_key(self) -> tuple[kinds.Kind, str]:
        run, id = self.span["run"], self.span["id"]
        if "parent" in self.span:
            return kinds.TRACE_OPEN, f"{keys.key_of_run(run)}/{id}"
        return kinds.TRACE_ROOTS, f"{keys.bucket_of(run)}/open/{id}"

    def _wait_key(self) -> str:
        # The key has no span id, so it stays the same when a durable turn runs again.
        return dumps([self.span["path"], self.span["name"], untagged(self.span.get("input"))])
