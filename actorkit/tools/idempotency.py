from __future__ import annotations

from contextvars import ContextVar
from random import Random


class CallKey:
    """The key of one call of a tool. Outside a durable turn it is made when first wanted."""

    __slots__ = ("_text", "_random")

    def __init__(self, text: str | None, random: Random | None = None) -> None:
        self._text, self._random = text, random

    def text(self) -> str:
        self._text = self._text or f"{(self._random or Random()).getrandbits(128):032x}"
        return self._text


current_key: ContextVar[CallKey | None] = ContextVar("actorkit.idempotency_key", default=None)


def idempotency_key() -> str:
    """In a tool, hex digits that name this call, for a service that can drop repeats.

    They are the same in each attempt, and when a durable turn runs again.
    """
    if (key := current_key.get()) is None:
        raise RuntimeError("idempotency_key() belongs in the body of a @tool")
    return key.text()
