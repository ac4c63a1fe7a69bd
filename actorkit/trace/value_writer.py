"""Masks a value and stores it as a field of a span. Call it through the `WorkQueue`."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ..base import Sliced
from ..codec import Json, fast_dumps, loads
from ..values import in_slices, with_pauses
from .batches import SpanBatcher
from .masks import Masks
from .pieces import PiecewiseEncoder
from .search_text import VALUE_FIELDS, Words, words_of_json
from .spans import SpanFields
from .values import LONGEST_INLINE, SUMMARY, LostValue, brief

LARGEST_STORED_AT_ONCE = 10_000
_BYTES_IN_A_SLICE = 4000

OnStored = Callable[[int], None]
"""It is given the number of bytes stored, which is 0 if the value was not kept."""


class LargeValue(NamedTuple):
    """A value that is still to be encoded. It must not change meanwhile."""

    encode: Callable[[PiecewiseEncoder], Json | LostValue]
    """It runs under `in_slices`, so it is paused wherever it reports its work."""


class ValueWriter:
    def __init__(self, batches: SpanBatcher, masks: Masks) -> None:
        self._batches, self._masks = batches, masks

    def store(
        self,
        span: SpanFields,
        field: str,
        value: Json | LostValue | LargeValue,
        summary: Json = None,
        on_stored: OnStored | None = None,
    ) -> Sliced[None] | None:
        """Store a small value, or return the slices that will store a large one.

        A long value, or a value with a `summary`, gets a record of its own. The span then holds
        only a summary and the key of that record.
        """
        size = 0
        if isinstance(value, LostValue):
            text = brief(self._masks.json(field, value.preview if summary is None else summary))
            span[field] = {SUMMARY: text, "lost": self._masks.text("", value.reason)}
        elif isinstance(value, LargeValue):
            return self.store_in_slices(span, field, value, summary, on_stored)
        else:
            try:
                if len(text := fast_dumps(value)) > LARGEST_STORED_AT_ONCE:
                    return self.store_in_slices(span, field, value, summary, on_stored)
                data, text = self._masks.json_and_text(field, value, text)
            except (ValueError, RecursionError) as error:
                return self.store(span, field, LostValue(None, str(error)), None, on_stored)
            if (size := len(text)) <= LONGEST_INLINE and summary is None:
                span[field] = data
            else:
                words = words_of_json(text) if field in VALUE_FIELDS else {}
                self._put(span, field, text, words, summary)
        if on_stored is not None:
            on_stored(size)
        return None

    def store_in_slices(
        self,
        span: SpanFields,
        field: str,
        value: Json | LargeValue,
        summary: Json,
        on_stored: OnStored | None,
    ) -> Sliced[None]:
        encoder = PiecewiseEncoder(self._masks)
        try:
            data = value
            if type(value) is LargeValue:
                data = yield from in_slices(value.encode, encoder)
            if type(data) is not LostValue:
                text, words = yield from with_pauses(_masked_text(encoder, field, data))
        except Exception as error:
            data = LostValue(None, str(error))
        if type(data) is LostValue:
            self.store(span, field, data, summary, on_stored)
            return
        self._put(span, field, text, words, summary)
        self._batches.write_if_full()
        if on_stored is not None:
            on_stored(len(text))

    def _put(self, span: SpanFields, field: str, text: str, words: Words, summary: Json) -> None:
        displayed = loads(text) if summary is None else self._masks.json(field, summary)
        key = self._batches.put_value(span, field, text, words)
        span[field] = {SUMMARY: brief(displayed), "key": key}


def _masked_text(encoder: PiecewiseEncoder, field: str, data: Json) -> Sliced[tuple[str, Words]]:
    """Return the data as masked JSON text, and the words by which a search finds it."""
    pieces, size = [], 0
    words: Words = {}
    for piece in encoder.pieces(field, data):
        pieces.append(piece)
        if field in VALUE_FIELDS:
            words |= words_of_json(piece)
        if not piece or (size := size + len(piece)) > _BYTES_IN_A_SLICE:
            size = 0
            yield
    return "".join(pieces), words
