"""Saving a value so that it comes back equal and of the same type, or not at all."""

from __future__ import annotations

import json
from typing import Any

from ..base import DataError
from .context import CodecContext, EntryStore, Host, codec_context
from .dispatch import codec_of
from .measuring import MOST_BYTES, check_size, difference, too_large
from .scalars import refuse_secrets
from .type_codec import Json, TypeMismatch

# ASCII, because a str may hold what no encoding of Unicode can.
dumps = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


class Codec:
    def __init__(self, host: Host) -> None:
        self._host = host

    def encode(self, value: Any, kind: Any, title: str) -> Json:
        """`title` names the value in an error, as in `order-17: scratchpad`."""
        if type(value) is kind and (kind is bool or (kind is int and -(2**63) < value < 2**63)):
            return value
        try:
            return self.write(value, kind, None)[0]
        except TypeMismatch as mismatch:
            raise refusal(title, mismatch) from mismatch.__cause__

    def text_of(self, value: Any, kind: Any, title: str) -> str:
        try:
            return self.write(value, kind, None)[1]
        except TypeMismatch as mismatch:
            raise refusal(title, mismatch) from mismatch.__cause__

    def decode(
        self, data: Json, kind: Any, title: str, advice: str = "", *, by_hand: bool = False
    ) -> Any:
        return self.read(data, kind, title, advice, by_hand)[0]

    def read(
        self, data: Json, kind: Any, title: str, advice: str, by_hand: bool
    ) -> tuple[Any, bool]:
        """The value, and whether a part of it was made up by a default's factory."""
        token = codec_context.set(context := CodecContext(self._host, by_hand=by_hand))
        try:
            return codec_of(kind).read(data), context.used_a_default_factory
        except TypeMismatch as mismatch:
            text = f"{title}{mismatch.place} {mismatch}. What is stored is kept{advice}"
            raise DataError(text) from mismatch.__cause__
        finally:
            codec_context.reset(token)

    def masked(self, text: str) -> str:
        return "***" if self._host.has_secret(dumps(text)) else text

    def write(self, value: Any, kind: Any, entry_store: EntryStore | None) -> tuple[Json, str]:
        """The value as JSON, and the text of that."""
        token = codec_context.set(context := CodecContext(self._host, entry_store))
        try:
            check_size(value, skip_versioned=entry_store is not None)
            codec = codec_of(kind)
            data = codec.write(value)
            text = self._dumped(data)
            # JSON would join two halves of a surrogate pair that a str keeps apart.
            if context.needs_round_trip_check or "\\ud" in text:
                _check_round_trip(value, codec.read(json.loads(text)))
            return data, text
        except RecursionError:
            raise TypeMismatch("is nested too deeply") from None
        finally:
            codec_context.reset(token)

    def flat_text(self, value: Any, kind: Any) -> str | None:
        """The same text as `write` gives, for the commonest scratchpad, at a third of the cost."""
        text = codec_of(kind).flat_text(value)
        return None if text is None else self._checked(text)

    def _dumped(self, data: Json) -> str:
        try:
            text = dumps(data)
        except ValueError:
            raise TypeMismatch("holds an int with more digits than Python will print") from None
        return self._checked(text)

    def _checked(self, text: str) -> str:
        if len(text) > MOST_BYTES:
            raise too_large()
        refuse_secrets(text, self._host)
        return text


def refusal(title: str, mismatch: TypeMismatch) -> DataError:
    return DataError(f"{title}{mismatch.place} {mismatch}, so it cannot be stored")


def _check_round_trip(value: object, read_back: object) -> None:
    if (place := difference(value, read_back)) is not None:
        mismatch = TypeMismatch("would come back changed")
        mismatch.place = place
        raise mismatch
