"""Signals in the store, and a durable turn's wait for one."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import anyio

from ..base import DataError
from ..codec import Codec, Json
from ..core.events import logger
from ..core.signals import Key, Signal, check_value

if TYPE_CHECKING:
    from .journal import Journal
    from .step import Step


class StoredSignal(NamedTuple):
    key: str
    data: Json
    """It stays JSON until a turn takes it, because only `wait_for` knows its type."""


def signal_fields(codec: Codec, path: str, signal: Signal[Any], value: object, id: object) -> Json:
    check_value(path, signal, value)
    title = f"{path}: the signal {signal.name}"
    return {
        "signal": signal.name,
        "id": codec.encode(id, Any, f"{title}: id"),
        "value": codec.encode(value, signal.type, title),
    }


def signal_key(codec: Codec, path: str, fields: Json) -> Key:
    name = fields["signal"]
    return name, codec.decode(fields.get("id"), Any, f"{path}: the id of the signal {name}")


def reserve(journal: Journal) -> None:
    """What an earlier run took is this turn's, also if the wait is inside a finished call."""
    turns = journal.turns
    if keys := {
        step.fields["signal"] for step in journal.steps.values() if "signal" in step.fields
    }:
        for key, stored in [each for each in turns.inbox.signals.all() if each[1].key in keys]:
            turns.inbox.signals.remove(key, stored)
            turns.taken_signals += ((key, stored),)


async def wait_for(journal: Journal, key: Key, signal: Signal[Any], timeout: float | None) -> Any:
    """The timeout counts from the first run's wait, and a re-run gets the same outcome."""
    turns, step = journal.turns, await journal.match_call(f"wait_for {signal.name}", key[1])
    if step.finished:
        return journal.replay(step, signal.type)
    await journal.before_a_new_call()
    title, now = f"{turns.path}: the signal {signal.name}", turns.runtime.now()
    journal.codec.encode(key[1], Any, f"{title}: id")
    if not step.recorded:
        journal.record(step, since=now)
    ends = math.inf if timeout is None else step.fields["since"] + timeout
    # A sleep would cut off a tool around this wait, and begin the user's own deadline anew.
    has_deadline = anyio.current_effective_deadline() - turns.runtime.loop.time() < ends - now
    turns.wakings[step] = None if journal.place().scope or has_deadline else ends
    try:
        return await _take(journal, step, key, signal, timeout)
    except TimeoutError as error:
        journal.record_error(step, error)
        raise
    finally:
        del turns.wakings[step]


async def _take(
    journal: Journal, step: Step, key: Key, signal: Signal[Any], timeout: float | None
) -> Any:
    turns, codec = journal.turns, journal.codec
    title = f"{turns.path}: the signal {signal.name}"
    while True:
        if not turns.inbox.signals.has(key):
            await journal.flush()
        spent = turns.runtime.now() - step.fields["since"]
        stored = await turns.inbox.signals.take(key, turns.wait_node, timeout, spent)
        try:
            value = codec.decode(stored.data, signal.type, title, by_hand=True)
            data = codec.encode(value, signal.type, title)
        except DataError as error:
            logger.error("%s, and the turn waits for another", error)
        else:
            turns.taken_signals += ((key, stored),)
            journal.record(step, value=data, signal=stored.key)
            return value
