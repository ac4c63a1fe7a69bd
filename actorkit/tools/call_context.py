"""What a tool's body can use of its own call: the idempotency key and the progress listener."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from random import Random
from typing import Any

from anyio.lowlevel import checkpoint


class CallKey:
    """The key of one call. Outside a durable turn, a random key is made on first use."""

    __slots__ = ("_text", "_random")

    def __init__(self, text: str | None, random: Random | None = None) -> None:
        self._text, self._random = text, random

    def text(self) -> str:
        self._text = self._text or f"{(self._random or Random()).getrandbits(128):032x}"
        return self._text


current_key: ContextVar[CallKey | None] = ContextVar("actorkit.idempotency_key", default=None)


def idempotency_key() -> str:
    """Return hex digits that identify the current tool call, so a service can drop duplicates.

    The key is the same in every attempt, and when a durable turn runs again.

    Returns:
        The key, which is different for each call of the tool.

    Raises:
        RuntimeError: The caller is not in the body of a tool.
    """
    if (key := current_key.get()) is None:
        raise RuntimeError(
            "idempotency_key() belongs in the body of a @tool or a step. A pydantic-ai tool is a"
            " step only in a durable turn, or if ActorkitDurability has options"
        )
    return key.text()


ProgressListener = Callable[[Any], object]

progress_listener: ContextVar[ProgressListener | None] = ContextVar(
    "actorkit.progress_listener", default=None
)


async def report_progress(value: object) -> None:
    """In a tool, pass a value to the caller's `on_progress` function, if there is one.

    In a thread, write `anyio.from_thread.run(report_progress, value)`. A tool that runs in a
    process cannot report progress.

    Args:
        value: Any object. It is never stored.

    An error of `on_progress` is raised here. If the call is cancelled, the value may not be
    reported.
    """
    await checkpoint()
    listener = progress_listener.get()
    if listener is not None and inspect.isawaitable(result := listener(value)):
        await result
