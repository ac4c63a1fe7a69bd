"""The kinds of records. Their owner is an actor's path unless it says otherwise."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..base import StoreError
from .store import Delete, Record

CHECKPOINT = "checkpoint"
ENTRY = "entry"
"""One revision of one entry of a `Log` or `Table`."""
MESSAGE = "message"
STEP = "step"
"""A call that an unfinished turn has made."""
SIGNAL = "signal"
LEDGER = "ledger"
"""What is kept beside the scratchpad."""
HISTORY = "history"
"""One message of an agent's conversation."""
REPLY = "reply"
"""By message id."""
RESULT = "result"
"""Of one item. Its owner is a pipeline."""
ALARM = "alarm"
"""When a member next has work. Its owner is the family."""
LETTER = "letter"
"""Its owner is the system, whose path is empty."""
LETTER_STEPS = "letter steps"
LISTED_JOB = "listed job"
"""Its key is the path of a job, and its owner the system."""

NOTE = "note"
VECTOR = "vector"
"""A note's embedding."""
MEMORY = "/memory"
EDITION = "edition"
"""Changes with the notes of the owner that is its key. Its own owner is `MEMORY`."""
SESSION_IN_USE = "session in use"
"""Changes with each write of the session that is its key. Its owner is `MEMORY`."""
SESSION = "/session/"
"""Begins the owner of a session's records."""
FAILURES = "/failures"
"""Owns the failure patterns, and what adaptive tools have learnt."""

CLUSTER = "/cluster"
NODE = "node"
"""The fencing number of a node's lease. Its owner is `CLUSTER`, as is a beat's."""
BEAT = "beat"
UNIT = "unit"
"""Who has a unit: the `node`, the `life` of that node, and the `fence` of this tenure."""
RETIRED = "retired"
"""Changes when a single actor has stopped for good, which holds for every node."""
LARGE = "large"
"""A message between nodes that is too large for NATS."""
POST = "/post"
"""Owns the messages on their way to another node. Their kind is the unit that they are for."""

PASSING = "\x1e"
"""Begins a message id that is only for asking again, should the actor move to another node."""
PASSING_REPLIES_LAST = 3600
COLLECTED = "\x1f"
"""Begins a message id that a durable turn gave its ask, to collect the reply by."""

OF_AN_ACTOR = (CHECKPOINT, ENTRY, MESSAGE, STEP, SIGNAL, LEDGER)


def parse(record: Record) -> Any:
    try:
        return json.loads(record.data)
    except (ValueError, TypeError):
        title = f"the {record.kind} {record.key} of {record.owner or 'the system'}"
        raise StoreError(f"the store is corrupt: {title} is not JSON") from None


@contextmanager
def reading(owner: str) -> Iterator[None]:
    """For records that are JSON, but not of the shape that we wrote."""
    try:
        yield
    except (LookupError, AttributeError, TypeError) as error:
        raise StoreError(f"the store is corrupt: a record of {owner} is malformed") from error


def reply_key(message_id: str) -> str:
    return json.dumps(message_id)  # An id may hold characters that a database refuses.


def session_owner(id: str) -> str:
    return SESSION + json.dumps(id)


def delete_one(owner: str, kind: str, key: str) -> Delete:
    return Delete(owner, kind, key, key)


def delete_below(owner: str, kind: str, prefix: str) -> Delete:
    """Those whose keys begin with the prefix and a slash, and go on in ASCII."""
    return Delete(owner, kind, f"{prefix}/", f"{prefix}/\x7f")


def erasure_of_notes(owner: str) -> list[Delete]:
    return [Delete(owner, NOTE), Delete(owner, VECTOR), delete_one(MEMORY, EDITION, owner)]
