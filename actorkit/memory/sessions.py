"""Sessions: the values, the turns and the position that the actors on one task share.

Each value and each turn is one record. A head record holds the position and the counts. Every
write compares and replaces the head, so that concurrent writers notice each other.
"""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from types import NoneType
from typing import Any, Self, TypeVar

import attrs

from supervisors.utils import check_count

from ..actors import System
from ..base import DataError, stored_as
from ..codec import TypeHint, dumps
from ..store import Change, Conflict, Expect, Record, kinds
from ..trace import untagged
from ..values import Blob, is_record
from .effects import Commit, run_effect
from .files import NoteFiles
from .notes import Note, note_from, record_of
from .scopes import CallerIdentity, caller_for, current_caller, key_of
from .service import MemoryService

T = TypeVar("T")

_SNAPSHOT_FORMAT = 1
_MAX_TURNS = 10_000
_MAX_VALUES = 1000
_MAX_VALUE_SIZE = 1_000_000
_MAX_SNAPSHOT_SIZE = 200_000_000


@stored_as("SessionTurn")
@attrs.frozen
class SessionTurn:
    """One entry of a session's conversation.

    Attributes:
        role: Who spoke, such as "user" or "assistant".
        text: What was said.
        agent: The path of the actor that added the entry, or None for code outside the actors.
        time: When the entry was added, in seconds since 1970.
    """

    role: str
    text: str
    agent: str | None
    time: float


@stored_as("Position")
@attrs.frozen
class Position:
    """How far a session's task has come.

    Attributes:
        agent: The agent that is working on the task now.
        step: How many times `Session.advance` has been called.
    """

    agent: str | None = None
    step: int = 0


@stored_as("_Head")
@attrs.define
class _Head:
    position: Position = Position()
    turns: int = 0
    values: int = 0


@stored_as("_Snapshot")
@attrs.frozen
class _Snapshot:
    format: int
    position: Position
    turns: list[SessionTurn]
    values: dict[str, str]
    notes: list[Note]


class Session:
    """The state that the actors on one task share: values, turns and a position.

    Each write is stored immediately, and a rollback does not undo it. A durable turn that runs
    again repeats no write. In a turn, use `Session.current()`: an actor can reach only the session
    of its message.

    A session expires when it has not been written for `Retention(sessions=...)`, which is 30 days
    by default. The whole session is then deleted when another session is next written.

    Args:
        system: The system whose store holds the session.
        id: The name of the session, of 1 to 200 characters.

    Attributes:
        id: The name of the session.

    Raises:
        ScopeError: The caller is an actor, and its message belongs to another session or to none.
    """

    def __init__(self, system: System, id: str) -> None:
        key_of("a session", id)
        self.id, self._system = id, system
        self._owner = self._caller().owner("session")
        self._service = system._runtime.service(MemoryService)
        self._records, self._codec = self._service.records, self._service.codec

    def __repr__(self) -> str:
        return f"<Session {self.id!r}>"

    @classmethod
    def current(cls) -> Self:
        """Return the session of the message that is being handled.

        Returns:
            The session that the sender chose with `ref.options(session=...)`, or that the sender's
            own turn belonged to.

        Raises:
            ScopeError: The message has no session.
        """
        (caller := current_caller()).owner("session")
        return cls(System(caller.runtime), caller.session or "")

    async def get(self, name: str, default: Any = None, *, type: Any = Any) -> Any:
        """Return a shared value.

        Args:
            name: The name that was given to `set`.
            default: The result if the session has no such value.
            type: The type of the value. An attrs class or a dataclass cannot be read without it.

        Returns:
            The value, or `default`.

        Raises:
            DataError: The stored value does not fit `type`.

        Cancelling the call changes nothing.
        """
        key = key_of("a value", name)
        if found := await self._read("get", {"name": name}, kinds.SESSION_VALUE, key, key):
            return self._codec.decode(json.loads(found[0][1]), type, f"session: {name}")
        return default

    async def values(self) -> dict[str, Any]:
        """Return all the shared values.

        Returns:
            The values by name, as plain JSON data.

        Cancelling the call changes nothing.
        """
        found = await self._read("values", {}, kinds.SESSION_VALUE)
        return {json.loads(key): untagged(json.loads(text)) for key, text in found}

    async def set(self, name: str, value: object) -> None:
        """Store a shared value, or remove it if `value` is None. The last write wins.

        Args:
            name: The name of the value, of 1 to 200 characters.
            value: Any data that can be stored.

        Raises:
            DataError: The value cannot be stored, or is larger than 1 MB.
            ValueError: The session already has 1,000 values.

        If the call is cancelled, the value may or may not have been stored.
        """
        self._encode(name, str, "a value's name")
        kind = type(value) if is_record(type(value)) else Any
        address = self._owner, kinds.SESSION_VALUE, key_of("a value", name)
        record = Record(*address, self._encode(value, kind, name))

        async def update(head: _Head) -> tuple[list[Change], None]:
            head.values += (value is not None) - (await self._records.get(*address) is not None)
            if head.values > _MAX_VALUES:
                raise ValueError(f"a session holds at most {_MAX_VALUES:,} values")
            return [kinds.delete_one(*address) if value is None else record], None

        await self._write("set", {"name": name, "value": value}, NoneType, update)

    async def add_turn(self, role: str, text: str) -> None:
        """Add an entry to the session's conversation. The last 10,000 entries are kept.

        Args:
            role: Who spoke, such as "user" or "assistant".
            text: What was said.

        Raises:
            DataError: `role` or `text` is not text, or the entry is larger than 1 MB.

        If the call is cancelled, the entry may or may not have been added.
        """
        data = self._encode_turn(SessionTurn(role, text, self._caller().actor, self._records.now()))

        async def update(head: _Head) -> tuple[list[Change], None]:
            head.turns += 1
            return [
                Record(self._owner, kinds.SESSION_TURN, f"{head.turns:012}", data),
                kinds.delete_one(self._owner, kinds.SESSION_TURN, f"{head.turns - _MAX_TURNS:012}"),
            ], None

        await self._write("add_turn", {"role": role, "text": text}, NoneType, update)

    async def turns(self, limit: int = 100) -> list[SessionTurn]:
        """Return the last entries of the session's conversation.

        Args:
            limit: The largest number of entries to return.

        Returns:
            The entries, the oldest first.

        Cancelling the call changes nothing.
        """
        check_count("turns: limit", limit)
        found = await self._read("turns", {"limit": limit}, kinds.SESSION_TURN, newest=limit)
        return [SessionTurn(**json.loads(text)) for _, text in reversed(found)]

    async def advance(self, agent: str | None = None) -> Position:
        """Count one step of the task, and return the new position.

        Args:
            agent: The agent that works on the task from now on. The default is the caller.

        Returns:
            The position as it is stored.

        If the call is cancelled, the step may or may not have been counted.
        """
        agent = self._caller().actor if agent is None else agent

        async def update(head: _Head) -> tuple[list[Change], Position]:
            head.position = Position(agent, head.position.step + 1)
            return [], head.position

        return await self._write("advance", {"agent": agent}, Position, update)

    async def position(self) -> Position:
        """Return the position that `advance` stored last.

        Returns:
            The current agent and the count of steps. After a kill, they say where to continue.

        Cancelling the call changes nothing.
        """
        found = await self._read("position", {}, kinds.SESSION_HEAD)
        return self._decode_head(found[0][1] if found else None).position

    async def snapshot(self) -> str:
        """Return the whole session, to save it or to pass it to `restore`.

        Returns:
            JSON text. It has the session's notes and their attachments, but not their vectors.

        Cancelling the call changes nothing.
        """

        async def work(_: Commit[str]) -> str:
            records = await self._records.session.read(
                self._owner,
                [kinds.SESSION_HEAD, kinds.SESSION_TURN, kinds.SESSION_VALUE, kinds.NOTE],
            )
            files = NoteFiles(self._caller().runtime, self._owner)
            snapshot = _Snapshot(
                _SNAPSHOT_FORMAT,
                self._decode_head(
                    next((it.data for it in records if it.kind == kinds.SESSION_HEAD), None)
                ).position,
                [SessionTurn(**kinds.parse(it)) for it in records if it.kind == kinds.SESSION_TURN],
                {json.loads(it.key): it.data for it in records if it.kind == kinds.SESSION_VALUE},
                [await files.loaded(note_from(it)) for it in records if it.kind == kinds.NOTE],
            )
            return self._encode_snapshot(snapshot)

        return await run_effect(self._caller(), "session.snapshot", {}, str, work)

    async def restore(self, snapshot: str) -> None:
        """Replace the whole session with a snapshot, which may be of another session or store.

        Args:
            snapshot: A text that `snapshot` has returned.

        Raises:
            ValueError: The text is not a snapshot, or is from a newer version of actorkit.

        If the call is cancelled, the session has been replaced either completely or not at all.
        """
        owner, saved = self._owner, self._decode_snapshot(snapshot)
        values = [
            Record(owner, kinds.SESSION_VALUE, key_of("a value", name), data)
            for name, data in saved.values.items()
        ]
        turns = [
            Record(owner, kinds.SESSION_TURN, f"{number:012}", self._encode_turn(turn))
            for number, turn in enumerate(saved.turns, 1)
        ]
        files = NoteFiles(self._caller().runtime, owner)
        notes = [
            record
            for note in (attrs.evolve(it, id=self._service.new_id()) for it in saved.notes)
            for record in (record_of(owner, note), *files.records_for(note))
        ]

        async def update(head: _Head) -> tuple[list[Change], None]:
            head.position, head.turns, head.values = saved.position, len(turns), len(values)
            # A new edition makes every process drop its copy of the notes.
            edition = Record(kinds.MEMORY, kinds.EDITION, owner, self._service.new_version())
            return [*kinds.erasure_of(owner), *values, *turns, *notes, edition], None

        await self._write("restore", {"snapshot": snapshot}, NoneType, update)

    async def erase(self) -> None:
        """Delete the whole session, including its notes.

        An agent's own conversation for this session is not deleted. Reset that conversation, or
        purge the agent.

        If the call is cancelled, the session has been deleted either completely or not at all.
        """

        async def work(commit: Commit[None]) -> None:
            async with self._service.lock_of(self._owner):
                await commit(kinds.erasure_of(self._owner), None)

        await run_effect(self._caller(), "session.erase", {}, NoneType, work)

    def _caller(self) -> CallerIdentity:
        return caller_for(self._system, None, self.id)

    async def _read(
        self,
        verb: str,
        arguments: dict[str, object],
        kind: str,
        *key_range: str,
        newest: int | None = None,
    ) -> list[tuple[str, str]]:
        """Return the key and data of each record. With `newest`, read that many from the end."""

        async def work(_: Commit[list[tuple[str, str]]]) -> list[tuple[str, str]]:
            found = await self._records.session.read(
                self._owner, [kind], *key_range, limit=newest, backwards=newest is not None
            )
            return [(record.key, record.data) for record in found]

        return await run_effect(
            self._caller(), f"session.{verb}", arguments, list[tuple[str, str]], work
        )

    async def _write(
        self,
        verb: str,
        arguments: dict[str, object],
        returns: type[T],
        update: Callable[[_Head], Awaitable[tuple[list[Change], T]]],
    ) -> T:
        """`update` edits the head, and returns other changes and the result. It may run again."""
        address = self._owner, kinds.SESSION_HEAD, ""

        async def work(commit: Commit[T]) -> T:
            async with self._service.lock_of(self._owner):
                while True:
                    retention = await self._service.extend_retention(self._owner)
                    record = await self._records.get(*address)
                    before = Expect(*address, None if record is None else record.data)
                    changes, result = await update(head := self._decode_head(before.data))
                    after = Record(*address, self._encode(head, _Head, "the position"))
                    with suppress(Conflict):  # Another process wrote first, so try again.
                        await commit([before, *changes, after, *retention], result)
                        return result

        return await run_effect(self._caller(), f"session.{verb}", arguments, returns, work)

    def _encode(self, value: object, kind: TypeHint, name: str) -> str:
        if len(text := self._codec.text_of(value, kind, f"session: {name}")) > _MAX_VALUE_SIZE:
            raise DataError(f"session: {name} is larger than {_MAX_VALUE_SIZE:,} bytes")
        return text

    def _encode_turn(self, turn: SessionTurn) -> str:
        self._encode((turn.role, turn.text), tuple[str, str], "a turn")  # Only as a check.
        return dumps(attrs.asdict(turn))

    def _decode_head(self, text: str | None) -> _Head:
        head: _Head = self._codec.decode(json.loads(text or "{}"), _Head, "a session")
        return head

    def _encode_snapshot(self, snapshot: _Snapshot) -> str:
        def serialise(_: object, __: object, value: object) -> object:
            return self._codec.encode(value, Blob, "a file") if isinstance(value, Blob) else value

        fields = attrs.asdict(
            snapshot,
            # An older version can then restore a session that has no attachments.
            filter=lambda field, value: field.name != "_attachment" or value is not None,
            value_serializer=serialise,
        )
        return dumps(fields)

    def _decode_snapshot(self, text: str) -> _Snapshot:
        if not (isinstance(text, str) and len(text) <= _MAX_SNAPSHOT_SIZE):
            raise ValueError(f"a snapshot is text of up to {_MAX_SNAPSHOT_SIZE:,} characters")
        try:
            if (data := json.loads(text))["format"] > _SNAPSHOT_FORMAT:
                raise ValueError("it is from a newer actorkit")
            snapshot: _Snapshot = self._codec.decode(data, _Snapshot, "it", tags_optional=True)
            for name, value in snapshot.values.items():
                self._encode(value, str, name)
                json.loads(value)
            if len(snapshot.turns) > _MAX_TURNS or len(snapshot.values) > _MAX_VALUES:
                raise ValueError("it has more turns or values than a session keeps")
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise ValueError(f"this is not a session's snapshot: {error!r:.300}") from None
        return snapshot
