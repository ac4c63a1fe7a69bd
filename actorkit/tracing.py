"""The options of the trace. `open_system` needs them without importing `actorkit.trace`."""

import inspect
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import attrs

from supervisors.utils import check_count

Redact = Callable[[str, str], str]


@attrs.frozen(kw_only=True)
class Tracing:
    """How a system keeps its trace. Pass it to `open_system` as `trace`, together with a store.

    Args:
        redact: A function `redact(field, text)` that returns what to store in place of each text.
            It is called after secrets have been masked. If it raises, the whole text is masked.
        largest: The size in bytes above which only a summary of a value is stored.
        sinks: Async functions, such as an `OpenTelemetry`, that are each given lists of finished
            spans. No actor waits for a sink.

    Raises:
        ValueError: `largest` is not a whole number of at least 0.
        TypeError: `redact` is not a synchronous function, or `sinks` is not a list or tuple.
    """

    redact: Redact | None = None
    largest: int = 1_000_000
    sinks: Sequence[Callable[[list[Any]], Awaitable[object]]] = ()

    def __attrs_post_init__(self) -> None:
        check_count("Tracing: largest", self.largest, least=0)
        is_plain = callable(self.redact) and not inspect.iscoroutinefunction(self.redact)
        if not (self.redact is None or is_plain):
            raise TypeError("Tracing: redact is a plain function of a field's name and its text")
        if not isinstance(self.sinks, list | tuple):
            raise TypeError(f"Tracing: sinks takes a list, not {self.sinks!r}")
