"""Saving a value so that it comes back equal and of the same type, or not at all."""

from __future__ import annotations

import json
from typing import Any

from ..base import DataError
from .context import Host, Shelver, Surroundings, surroundings
from .dispatch import form_of
from .measuring import MOST_BYTES, check_size, difference, too_large
from .scalars import refuse_secrets
from .type_codec import Json, Misfit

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
        except Misfit as misfit:
            raise refusal(title, misfit) from misfit.__cause__

    def text_of(self, value: Any, kind: Any, title: str) -> str:
        try:
            return self.write(value, kind, None)[1]
        except Misfit as misfit:
            raise refusal(title, misfit) from misfit.__cause__

    def decode(
        self, data: Json, kind: Any, title: str, advice: str = "", *, by_hand: bool = False
    ) -> Any:
        return self.read(data, kind, title, advice, by_hand)[0]

    def read(
        self, data: Json, kind: Any, title: str, advice: str, by_hand: bool
    ) -> tuple[Any, bool]:
        """The value, and whether a part of it was made up by a default's factory."""
        token = surroundings.set(around := Surroundings(self._host, by_hand=by_hand))
        try:
            return form_of(kind).read(data), around.made_up
        except Misfit as misfit:
            text = f"{title}{misfit.place} {misfit}. What is stored is kept{advice}"
            raise DataError(text) from misfit.__cause__
        finally:
            surroundings.reset(token)

    def masked(self, text: str) -> str:
        return "***" if self._host.has_secret(dumps(text)) else text

    def write(self, value: Any, kind: Any, shelver: Shelver | None) -> tuple[Json, str]:
        """The value as JSON, and the text of that."""
        token = surroundings.set(around := Surroundings(self._host, shelver))
        try:
            check_size(value, skip_versioned=shelver is not None)
            form = form_of(kind)
            data = form.write(value)
            text = self._dumped(data)
            # JSON would join two halves of a surrogate pair that a str keeps apart.
            if around.in_doubt or "\\ud" in text:
                _check_way_back(value, form.read(json.loads(text)))
            return data, text
        except RecursionError:
            raise Misfit("is nested too deeply") from None
        finally:
            surroundings.reset(token)

    def flat_text(self, value: Any, kind: Any) -> str | None:
        """The same text as `write` gives, for the commonest scratchpad, at a third of the cost."""
        text = form_of(kind).flat_text(value)
        return None if text is None else self._checked(text)

    def _dumped(self, data: Json) -> str:
        try:
            text = dumps(data)
        except ValueError:
            raise Misfit("holds an int with more digits than Python will print") from None
        return self._checked(text)

    def _checked(self, text: str) -> str:
        if len(text) > MOST_BYTES:
            raise too_large()
        refuse_secrets(text, self._host)
        return text


def refusal(title: str, misfit: Misfit) -> DataError:
    return DataError(f"{title}{misfit.place} {misfit}, so it cannot be stored")


def _check_way_back(value: object, read_back: object) -> None:
    if (place := difference(value, read_back)) is not None:
        misfit = Misfit("would come back changed")
        misfit.place = place
        raise misfit
