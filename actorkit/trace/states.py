"""Stores scratchpads for replays, each as the `state` of a turn's span.

A large scratchpad is stored in the background, a slice at a time, so that the event loop runs on.
The slices are read from a checkpoint, so the actor can take further turns meanwhile.
"""

from __future__ import annotations

from contextlib import suppress
from functools import partial

import attrs

from ..codec import MAX_JSON_BYTES, Json, TypeHint, is_larger
from ..core import TurnLoop, scratchpad_type_of
from ..values import snapshot
from .masks import Masks
from .pieces import PiecewiseEncoder
from .spans import SpanFields
from .value_writer import LARGEST_STORED_AT_ONCE, LargeValue, ValueWriter
from .values import CODEC, LostValue, encode_exactly, preview, reason_for_size, secret_fields
from .work_queue import WorkQueue

_TITLE = "the scratchpad"


@attrs.define(eq=False, weakref_slot=False)
class StoredState:
    size: int | None = None
    """The number of bytes stored. It is None while pending, and 0 if the state was not kept."""

    def set_size(self, size: int) -> None:
        self.size = size


class StateWriter:
    def __init__(self, queue: WorkQueue, values: ValueWriter, masks: Masks, largest: int) -> None:
        self._queue, self._values, self._masks, self._largest = queue, values, masks, largest

    def store(self, span: SpanFields, turn_loop: TurnLoop, *, has_crashed: bool) -> StoredState:
        """Store the scratchpad as it was when the span's turn began."""
        actor, committed = turn_loop.actor, turn_loop.checkpoints.committed
        scratchpad, hint = committed if has_crashed else actor.scratchpad, scratchpad_type_of(actor)
        state = StoredState()
        if self._largest <= LARGEST_STORED_AT_ONCE or not _is_large(scratchpad):
            write = partial(CODEC.encode, scratchpad, hint, _TITLE)
            data = encode_exactly(scratchpad, write, self._largest)
            self._queue.do(self._values.store, span, "state", data, None, state.set_size)
            return state
        # Only a lifespan can have changed the scratchpad since its last checkpoint.
        may_differ = actor._actorkit_class_info.has_lifespan and not has_crashed
        copy = snapshot(scratchpad) if may_differ else committed
        value = LargeValue(partial(self._encode, copy, hint))
        self._queue.do_in_slices(
            self._values.store_in_slices(span, "state", value, preview(copy), state.set_size)
        )
        return state

    def _encode(
        self, scratchpad: object, hint: TypeHint, encoder: PiecewiseEncoder
    ) -> Json | LostValue:
        # If the scratchpad cannot be stored, this is all that the masks learn from it.
        for field, secret in secret_fields(scratchpad):
            self._masks.text(field, secret)
        if is_larger(scratchpad, min(self._largest, MAX_JSON_BYTES)):
            return LostValue(None, reason_for_size(self._largest))
        return encoder.encode(scratchpad, hint, _TITLE)


def _is_large(scratchpad: object) -> bool:
    # A value that cannot be measured cannot be encoded either, and `encode_exactly` will say why.
    with suppress(Exception):
        return is_larger(scratchpad, LARGEST_STORED_AT_ONCE)
    return False
