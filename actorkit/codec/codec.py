"""The entry point for encoding and decoding whole values."""

from __future__ import annotations

from types import NoneType
from typing import Any

from ..base import DataError
from .context import ALLOWANCE, CodecContext, EntryStore, Host, Oversized, codec_context
from .dispatch import codec_of
from .json_text import dumps, dumps_in_pieces, fast_dumps, has_surrogates, loads
from .mismatch import TypeMismatch
from .scalars import refuse_secrets
from .sizes import check_size
from .traversal import MAX_JSON_BYTES, difference, too_large
from .type_codec import Json
from .type_hints import TypeHint


class Codec:
    """Converts the values of one system to and from JSON.

    A value is encoded only if decoding will give an equal value of the same type.

    In every method, `hint` is the declared type of the value. `title` names the value in an error
    message, as in `order-17: scratchpad`, and `advice` is added to the end of that message.
    `tags_optional` means that the JSON may have no type tags.

    With `only_small`, a value that would have to be measured is refused as too large instead.
    """

    def __init__(
        self, host: Host, *, omits_blob_data: bool = False, only_small: bool = False
    ) -> None:
        self._host, self._omits_blob_data, self._only_small = host, omits_blob_data, only_small

    def encode(self, value: Any, hint: TypeHint, title: str) -> Json:
        if (cls := type(value)) is hint and (
            cls is bool or (cls is int and -(2**63) < value < 2**63)
        ):
            return value
        if value is None and hint is NoneType:
            return None
        try:
            return self.write(value, hint, None)[0]
        except TypeMismatch as mismatch:
            raise cannot_store_error(title, mismatch) from mismatch.__cause__

    def text_of(self, value: object, hint: TypeHint, title: str) -> str:
        try:
            return self.write(value, hint, None)[1]
        except TypeMismatch as mismatch:
            raise cannot_store_error(title, mismatch) from mismatch.__cause__

    def check_size(self, value: object, title: str) -> None:
        """Refuse an oversized value, before time is spent on copying it."""
        try:
            check_size(value)
        except TypeMismatch as mismatch:
            raise cannot_store_error(title, mismatch) from None

    def decode(
        self,
        data: Json,
        hint: TypeHint,
        title: str,
        advice: str = "",
        *,
        tags_optional: bool = False,
    ) -> Any:
        return self.read(data, hint, title, advice, tags_optional)[0]

    def read(
        self, data: Json, hint: object, title: str, advice: str, tags_optional: bool
    ) -> tuple[Any, bool]:
        """Return the value, and whether a default factory filled in a missing field."""
        if type(data) in (codec := codec_of(hint)).unchanged_types:
            return data, False
        token = codec_context.set(context := CodecContext(self._host))
        context.tags_optional = tags_optional
        try:
            return codec.read(data), context.used_a_default_factory
        except TypeMismatch as mismatch:
            raise _cannot_read_error(title, mismatch, advice) from mismatch.__cause__
        finally:
            codec_context.reset(token)

    def masked(self, text: str) -> str:
        return "***" if self._host.has_secret(dumps(text)) else text

    def write(
        self, value: object, hint: object, entry_store: EntryStore | None
    ) -> tuple[Json, str]:
        """Return the value as JSON data and as JSON text, or raise `TypeMismatch`."""
        codec = codec_of(hint)
        if type(value) in codec.unchanged_types and (
            type(value) is not str or _is_short_ascii(value)
        ):
            return value, self._checked_text(value)
        context = CodecContext(
            self._host, entry_store, self._omits_blob_data, value, self._only_small
        )
        token = codec_context.set(context)
        try:
            if type(value) is str:
                context.spend(len(value))
            data = codec.write(value)
            if context.allowance < 0:  # The last strings have used it up.
                context.measure()
            text = self._checked_text(data, context.is_large)
            # Parsing JSON joins two adjacent surrogates into one character, which changes the str.
            if context.needs_round_trip_check or ("\\ud" in text and has_surrogates(data)):
                read_back = codec.read(loads(text))
                if (place := difference(value, read_back)) is not None:
                    raise TypeMismatch("would come back changed", place)
            return data, text
        except Oversized as oversized:
            raise oversized.mismatch from None
        except RecursionError:
            raise TypeMismatch("is nested too deeply") from None
        finally:
            codec_context.reset(token)

    def _checked_text(self, data: Json, is_large: bool = False) -> str:
        try:
            text = dumps_in_pieces(data) if is_large else fast_dumps(data)
        except ValueError:
            raise TypeMismatch("holds an int with more digits than Python will print") from None
        if len(text) > MAX_JSON_BYTES:
            raise too_large()
        refuse_secrets(text, self._host)
        return text


def _is_short_ascii(text: str) -> bool:
    return len(text) < ALLOWANCE and text.isascii()


def cannot_store_error(title: str, mismatch: TypeMismatch) -> DataError:
    return DataError(f"{title}{mismatch.place} {mismatch}, so it cannot be stored")


def _cannot_read_error(title: str, mismatch: TypeMismatch, advice: str) -> DataError:
    return DataError(f"{title}{mismatch.place} {mismatch}. What is stored is kept{advice}")
