"""What a replay needs of an actor's past: the scratchpad that a turn began with, and its requests.

Storing either whole each time would grow with the square of a conversation. So a turn points to the
one before it, and a request to the one that it extends, back to the last whole scratchpad.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from ..base import explicit_name
from ..codec import Json
from ..core import TurnLoop, rollback, scratchpad_type_of
from ..values import field_names
from .batches import Batches
from .spans import Fields
from .values import CODEC, Lost, exact, shown

# A new scratchpad is stored when the turns since have stored as much as the last one took.
_BYTES_FOR_A_TURN = 32
_MOST_TURNS = 2000
_LEAST_SECONDS = 1
_MOST_SECONDS = 3600
_THREADS_KEPT = 4
_REQUEST_FIELDS = ("instructions", "tools", "tool_choice", "max_tokens")

Pointer = tuple[str, str]
"""A run, and a span of it."""


class Lineage:
    __slots__ = (
        "actor",
        "open",
        "budget",
        "credit",
        "_last",
        "_cost",
        "_turns",
        "_time",
        "_threads",
    )

    def __init__(self, actor: object) -> None:
        self.actor = actor
        self.open: Any = None
        """The turn in progress."""
        self.budget: Json = None
        self.credit = self._turns = 0
        self._last: Pointer | None = None
        self._cost = self._time = 0.0
        self._threads: dict[str, tuple[Any, Pointer]] | None = None

    def begin(self, turn_loop: TurnLoop, span: Fields, batches: Batches, largest: int) -> None:
        self._turns += 1
        self.credit += _BYTES_FOR_A_TURN
        age = span["start"] - self._time
        is_earned = age > _LEAST_SECONDS and self.credit >= self._cost
        if self._last is None or is_earned or self._turns > _MOST_TURNS or age > _MOST_SECONDS:
            self.store_state(turn_loop, turn_loop.actor.scratchpad, span, batches, largest)
        else:
            span["after"] = self._last

    def restart(self) -> None:
        """Make the next turn store its scratchpad, because earlier turns may have been purged."""
        self._time = -math.inf

    def store_state(
        self, turn_loop: TurnLoop, scratchpad: object, span: Fields, batches: Batches, largest: int
    ) -> None:
        def write() -> Json:
            return CODEC.encode(scratchpad, scratchpad_type_of(turn_loop.actor), "the scratchpad")

        state = exact(scratchpad, write, largest)
        self._cost = batches.keep(span, "state", state)
        if isinstance(state, Lost):  # The next try would be as dear, and fail as well.
            self._cost = _BYTES_FOR_A_TURN * _MOST_TURNS
        if (version := turn_loop.actor._actorkit_class_info.version) > 1:
            span["version"] = version
        if getattr(turn_loop.inbox, "family", None) is not None:
            span["member"] = True
        self.credit, self._turns, self._time = 0, 0, span["start"]
        self._threads = None

    def end(self, span: Fields, has_committed: bool) -> None:
        if span["outcome"] == "returned":
            is_a_rollback = span["name"] == explicit_name(rollback)  # A replay lacks checkpoints.
            self._last = None if is_a_rollback else (span["run"], span["id"])
            return
        self._threads = None
        if has_committed or "state" in span:  # What an interruption keeps cannot be replayed.
            self._last = None

    def request(self, request: Any, span: Fields, largest: int) -> Json | Lost:
        """What it adds to an earlier one with the same instructions."""
        threads = self._threads = self._threads or {}
        earlier, base = threads.pop(request.instructions, (None, None))
        kept = 0 if earlier is None else _common_start(earlier.messages, request.messages)
        changed = partial(_has_changed, earlier, request)
        parts = {name: getattr(request, name) for name in _REQUEST_FIELDS if changed(name)}
        data = shown(parts | {"messages": list(map(_short, request.messages[kept:]))}, largest)
        if isinstance(data, Lost):
            return data
        if base is not None:
            span["extends"] = [*base, kept]
        threads[request.instructions] = request, (span["run"], span["id"])
        if len(threads) > _THREADS_KEPT:
            del threads[next(iter(threads))]
        return data


def whole_request(request: Any, largest: int) -> Json | Lost:
    parts = {name: getattr(request, name) for name in _REQUEST_FIELDS}
    return shown(parts | {"messages": list(map(_short, request.messages))}, largest)


def _short(message: Any) -> dict[str, Any]:
    """A provider's reasoning is opaque, and long."""
    names = (name for name in field_names(type(message)) if name != "reasoning")
    return {name: value for name in names if (value := getattr(message, name)) or name == "text"}


def _has_changed(earlier: Any, request: Any, name: str) -> bool:
    return earlier is None or getattr(earlier, name) != getattr(request, name)


def _common_start(old: tuple[Any, ...], new: tuple[Any, ...]) -> int:
    if new[: len(old)] == old:
        return len(old)
    pairs = enumerate(zip(old, new, strict=False))
    return next((place for place, (was, now) in pairs if was != now), len(new))


def lineage_of(turn_loop: TurnLoop | None) -> Lineage | None:
    """None until the actor's first traced turn."""
    state = None if turn_loop is None else turn_loop.interceptor_state
    return state if isinstance(state, Lineage) else None
