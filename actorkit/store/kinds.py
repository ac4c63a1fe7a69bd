"""Every kind of record that a store holds, with its owner, its retention and its erase rule.

This is the only list. Expiry times, `erase`, `purge` and the table in docs/reference/store.md
follow from it. The names are part of the stored format, so they never change.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from json.encoder import encode_basestring_ascii

from ..base import StoreError
from ..codec import Json, loads
from .interface import Change, Delete, DeleteAll, Record
from .retention import DAY, Retention

# The owners that are not an actor's path.
SYSTEM = ""
MEMORY, FAILURES, LEASES, TRACE = "/memory", "/failures", "/leases", "/trace"
CLUSTER, POST = "/cluster", "/post"
SESSION = "/session/"
"""Begins the owner of a session's records."""


class Erasure(Enum):
    """Which call deletes a record. `purge` does all that `erase` does."""

    BY_OWNER = "`erase` of its owner"
    BY_KEY = "`erase` of the path in its key"
    BY_CONTENT = "`purge`, if it concerns the person"
    NEVER = "neither"


class Kind(str):
    """The text in a record's `kind` column, and the rules for such records.

    Args:
        name: The stored text.
        owner: The owner of these records. It is None if that is a path or a memory scope.
        holds: What the record contains, for the docs.
        kept: How long the record is kept: the name of a field of `Retention`, or seconds. It is
            None if the record does not expire by a fixed rule.
        erasure: Which call deletes the record.
    """

    owner: str | None
    holds: str
    kept: str | float | None
    erasure: Erasure

    def __new__(
        cls,
        name: str,
        owner: str | None,
        holds: str,
        kept: str | float | None = None,
        erasure: Erasure = Erasure.BY_CONTENT,
    ) -> Kind:
        kind = super().__new__(cls, name)
        kind.owner, kind.holds, kind.kept, kind.erasure = owner, holds, kept, erasure
        REGISTRY.append(kind)
        return kind

    def seconds_kept(self, retention: Retention | None = None) -> float:
        """`retention` is required if `kept` names one of its fields."""
        assert self.kept is not None
        return getattr(retention, self.kept) if isinstance(self.kept, str) else self.kept


REGISTRY: list[Kind] = []


def _of_a_path(name: str, holds: str, kept: str | float | None = None) -> Kind:
    return Kind(name, None, holds, kept, Erasure.BY_OWNER)


def _of_a_guard(name: str, holds: str, kept: float | None = None) -> Kind:
    return Kind(name, "/<type of guard>/<name>", holds, kept, Erasure.NEVER)


def _of_the_trace(name: str, holds: str) -> Kind:
    return Kind(name, TRACE, holds, "trace")


# Durable actors.
CHECKPOINT = _of_a_path("checkpoint", "one of an actor's last three scratchpads")
ENTRY = _of_a_path("entry", "one entry of a `Log` or `Table`, under `id/place/revision`")
MESSAGE = _of_a_path("message", "a message whose turn has not ended")
STEP = _of_a_path("step", "a call that an unfinished turn has made")
SIGNAL = _of_a_path("signal", "a signal that no committed turn has consumed")
LEDGER = _of_a_path("ledger", "what no rollback undoes: an agent's usage, approvals and errors")
REPLY = _of_a_path("reply", "the outcome of a message id", "message_ids")
HISTORY = _of_a_path("history", "one message of an agent's conversation", "history")
ATTACHMENT = _of_a_path("attachment", "a file that has left the conversation, by digest", "history")
RETIRED_MESSAGE = _of_a_path(
    "retired message", "a message that only the transcript still shows, by id", "history"
)
RESULT = _of_a_path("result", "one finished item of a pipeline", "pipelines")
STAGE = _of_a_path("stage", "what one stage of a pipeline has done, or an added item", "pipelines")
ALARM = _of_a_path("alarm", "in `due`, when a member of this family next has work")
SHARDS = _of_a_path("shards", "the number of shards of this family")
LETTER = Kind("letter", SYSTEM, "a dead letter", "dead_letters")
LETTER_STEPS = Kind("letter steps", SYSTEM, "the calls of a dead letter's turn", "dead_letters")
OPENING = Kind("system", SYSTEM, "who has the store open, or had it last", None, Erasure.NEVER)

OF_AN_ACTOR = (CHECKPOINT, ENTRY, MESSAGE, STEP, SIGNAL, LEDGER)
"""What a durable actor reads when it starts."""

# Programs and integrations.
USER_RECORD = _of_a_path("user record", "a value that a program keeps with `system.records`")

# Schedules and guards.
JOB = _of_a_path("job", "how far a job's schedule has been followed")
RECEIPT = _of_a_path("receipt", "one slot of a job", "receipts")
FAILURE = _of_a_path("failure", "a slot that a job has given up", "receipts")
HEARTBEAT = _of_a_path("heartbeat", "its last beat, its findings, and when each check ran")
LISTED_JOB = Kind("listed job", SYSTEM, "the path of a job, in the key", None, Erasure.BY_KEY)
LEASE = Kind("lease", LEASES, "until when a lease is held", None, Erasure.NEVER)
FENCE = Kind("fence", LEASES, "a lease's fencing number", None, Erasure.NEVER)
GUARD = _of_a_guard("guard", "a named guard's state", 30 * DAY)
USE = _of_a_guard("use", "one call, for as long as it is in a rate limit's window")
SHARED_GUARD = _of_a_guard("shared", "a guard's state for the whole cluster", 400 * DAY)

# Memory. A scope is an actor's path, `/global`, or `SESSION` and an id.
NOTE = _of_a_path("note", "a note of this scope")
VECTOR = _of_a_path("vector", "a note's embedding, with the model's name")
NOTE_FILE = _of_a_path("note file", "the content of a note's attachment")
IMAGE_VECTOR = _of_a_path("image vector", "the embedding of a note's image, with the model's name")
SESSION_HEAD = _of_a_path("head", "a session's agent and step")
SESSION_TURN = _of_a_path("turn", "one turn of a session")
SESSION_VALUE = _of_a_path("value", "one shared value of a session")
EDITION = Kind("edition", MEMORY, "a mark that changes with a scope's notes", None, Erasure.BY_KEY)
SESSION_IN_USE = Kind(
    "session in use", MEMORY, "in `due`, when a whole session expires", "sessions", Erasure.BY_KEY
)
PATTERN = Kind("pattern", FAILURES, "a failure's signature and count", 90 * DAY)
HABITS = Kind("habits", FAILURES, "what an adaptive tool has learnt", 90 * DAY)

# Clusters. The owner `POST` has the messages on their way to another node; their kind is a unit.
NODE = Kind("node", CLUSTER, "the fencing number of a node's lease", None, Erasure.NEVER)
BEAT = Kind("beat", CLUSTER, "a node's last heartbeat", None, Erasure.NEVER)
SLOT = Kind("slot", CLUSTER, "which node holds one slot of a semaphore", None, Erasure.NEVER)
UNIT = Kind("unit", CLUSTER, "which node has a shard, an actor or a task")
RETIRED = Kind("retired", CLUSTER, "a mark that an actor has stopped on every node", DAY)
LARGE = Kind("large", CLUSTER, "a message between nodes that is too large for NATS", 3600)

# The trace. Each description begins with the form of the key.
TRACE_ROOTS = _of_the_trace(
    "roots", "`bucket/batch`: the first spans of up to 100 runs; `bucket/open/span`: an open one"
)
TRACE_SPANS = _of_the_trace("spans", "`run/batch`: some of a run's other spans")
TRACE_OPEN = _of_the_trace("open", "`run/span`: a span that has not finished")
TRACE_VALUE = _of_the_trace("value", "`run/span/field`: a value that is too long for its span")
TRACE_TOTALS = _of_the_trace("totals", "`run/batch`: the sums of a run's spans from that batch on")
TRACE_FAILED = _of_the_trace("failed", "`run`: a mark that the run failed")
TRACE_INDEX = _of_the_trace(
    "index", "`section/group/part`: what a group of runs contains, so that a search can skip it"
)
TRACE_EVENTS = _of_the_trace("events", "`batch`: events that belong to no run")
TRACE_BATCH = _of_the_trace("batch", "`time/batch`: the keys of the spans of one write")
TRACE_LETTER = _of_the_trace("letter", "`batch`: a dead letter that only its program holds")
TRACE_FEEDBACK = _of_the_trace("feedback", "`run/id`: feedback on a run")
TRACE_STATISTICS = _of_the_trace("statistics", "`day`: that day's sums")
TRACE_WAITING = Kind("waiting", TRACE, "a turn's wait for a signal", 400 * DAY)
TRACE_SNAPSHOT = _of_the_trace(
    "picture", "`node`: the latest snapshot of the tree. A lone system's is kept for 400 days"
)


def erasure_of(owner: str) -> list[Change]:
    """The changes that delete all the records of one path, scope or session."""
    by_key = (kind for kind in REGISTRY if kind.erasure is Erasure.BY_KEY)
    return [DeleteAll(owner), *(delete_one(str(kind.owner), kind, owner) for kind in by_key)]


def delete_one(owner: str, kind: str, key: str) -> Delete:
    return Delete(owner, kind, key, key)


def delete_below(owner: str, kind: str, prefix: str) -> Delete:
    """Delete the records whose keys are the prefix, a slash and any ASCII text."""
    return Delete(owner, kind, f"{prefix}/", f"{prefix}/\x7f")


def reply_key(message_id: str) -> str:
    return encode_basestring_ascii(message_id)  # An id may hold characters that a database refuses.


def session_owner(id: str) -> str:
    return SESSION + json.dumps(id)


def parse(record: Record) -> Json:
    try:
        return loads(record.data)
    except (ValueError, TypeError):
        title = f"the {record.kind} {record.key} of {record.owner or 'the system'}"
        raise StoreError(f"the store is corrupt: {title} is not JSON") from None


@contextmanager
def reading(owner: str) -> Iterator[None]:
    """Report a record that is valid JSON, but has the wrong fields, as a `StoreError`."""
    try:
        yield
    except (LookupError, AttributeError, TypeError) as error:
        raise StoreError(f"the store is corrupt: a record of {owner} is malformed") from error
