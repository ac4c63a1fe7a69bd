import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from anyio.lowlevel import checkpoint

Listener = Callable[[Any], object]

listener: ContextVar[Listener | None] = ContextVar("actorkit.progress_listener", default=None)


async def report_progress(value: object) -> None:
    """In a tool, pass `value` to the caller's `on_progress`, if there is one. It is never stored.

    From a thread, write `anyio.from_thread.run(report_progress, value)`.
    """
    await checkpoint()
    if (listen := listener.get()) is not None and inspect.isawaitable(result := listen(value)):
        await result
