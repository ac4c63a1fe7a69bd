"""Signals in the store, and a durable turn's wait for one."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from ..data.codec import Codec
from ..data.form import Json
from ..errors import DataError
from ..events import logger
from ..signals import Key, Signal, check_value

if TYPE_CHECKING:
    from .journal import Journal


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


async def wait_for(journal: Journal, key: Key, signal: Signal[Any], timeout: float | None) -> Any:
    """The timeout counts from the first run's wait, and a re-run gets the same outcome."""
    turns, step = journal.turns, journal.match(f"wait_for {signal.name}", key[1])
    signals, now = turns.inbox.signals, turns.runtime.now
    if step.finished:
        for stored in [each for each in signals.kept(key) if each.key == step.fields.get("signal")]:
            signals.remove(key, stored)
            turns.taken_signals += ((key, stored),)
        return journal.replay(step, signal.type)
    journal.codec.encode(key[1], Any, f"{turns.path}: the signal {signal.name}: id")
    if not step.recorded:
        journal.record(step, since=now())
    since = step.fields["since"]
    while True:
        if not signals.kept(key):
            await journal.flush()
        turns.wait_ends = float("inf") if timeout is None else since + timeout
        try:
            stored = await signals.take(key, turns.strand, timeout, spent=now() - since)
        except TimeoutError as error:
            journal.record_error(step, error)
            raise
        try:
            title = f"{turns.path}: the signal {signal.name}"
            value = journal.codec.decode(stored.data, signal.type, title)
        except DataError as error:
            logger.error("%s, and the turn waits for another", error)
        else:
            turns.taken_signals += ((key, stored),)
            journal.record(step, value=stored.data, signal=stored.key)
            return value
