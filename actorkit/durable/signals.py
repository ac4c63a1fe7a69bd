"""Stored signals, and the `wait_for` of a durable turn."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, TypeVar

import anyio

from ..base import DataError
from ..codec import Codec, Json
from ..core import Signal, SignalKey, logger
from ..journal import Journal, Step

T = TypeVar("T")


class StoredSignal(NamedTuple):
    key: str
    data: Json
    """The value stays JSON until a turn takes it, because only `wait_for` knows its type."""


def signal_key(codec: Codec, path: str, fields: Json) -> SignalKey:
    name = fields["signal"]
    return name, codec.decode(fields.get("id"), Any, f"{path}: the id of the signal {name}")


def retake_signals(journal: Journal) -> None:
    """Take the signals that an earlier run took, even inside calls that this run will skip."""
    turn_loop, keys = journal.turn_loop, journal.signal_keys
    if keys:
        turn_loop.taken_signals += turn_loop.inbox.signals.take_where(
            lambda signal: isinstance(signal, StoredSignal) and signal.key in keys
        )


async def wait_for(
    journal: Journal,
    key: SignalKey,
    signal: Signal[T],
    timeout: float | None,
    wake_times: dict[Step, float | None],
) -> T:
    """The timeout counts from the wait of the first run, and a later run gets the same outcome."""
    turn_loop, step = journal.turn_loop, await journal.match_call(f"wait_for {signal.name}", key[1])
    if step.finished:
        recorded: T = journal.replay(step, signal.type)
        return recorded
    await journal.check_new_call_allowed()
    title, now = f"{turn_loop.path}: the signal {signal.name}", turn_loop.runtime.now()
    journal.codec.encode(key[1], Any, f"{title}: id")
    if not step.recorded:
        step.since = now
        journal.record(step)
    deadline = math.inf if timeout is None else (step.since or 0) + timeout
    # Passivation would cancel a tool around this wait, and restart the user's own deadline.
    has_deadline = (
        anyio.current_effective_deadline() - turn_loop.runtime.loop.time() < deadline - now
    )
    wake_times[step] = None if journal.position().scope or has_deadline else deadline
    try:
        return await _take_signal(journal, step, key, signal, timeout)
    except TimeoutError as error:
        journal.record_error(step, error)
        raise
    finally:
        del wake_times[step]


async def _take_signal(
    journal: Journal, step: Step, key: SignalKey, signal: Signal[T], timeout: float | None
) -> T:
    turn_loop, codec = journal.turn_loop, journal.codec
    title = f"{turn_loop.path}: the signal {signal.name}"
    while True:
        if not turn_loop.inbox.signals.has(key):
            await journal.flush()
        spent = turn_loop.runtime.now() - (step.since or 0)
        stored = await turn_loop.inbox.signals.take(key, turn_loop.wait_node, timeout, spent)
        assert isinstance(stored, StoredSignal)
        try:
            value: T = codec.decode(stored.data, signal.type, title, tags_optional=True)
            data = codec.encode(value, signal.type, title)
        except DataError as error:
            logger.error("%s, and the turn waits for another", error)
        else:
            turn_loop.taken_signals += ((key, stored),)
            step.value, step.signal = data, stored.key
            journal.signal_keys.add(stored.key)
            journal.record(step)
            return value
