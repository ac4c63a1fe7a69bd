from __future__ import annotations

import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Self

import attrs

from supervisors.utils import check_count

from ..actors import System
from ..base import DataError, stored_as
from ..codec import dumps
from ..store import Change, Conflict, Expect, Record, kinds
from ..trace import untagged
from ..values import is_record
from .effects import Commit, once
from .notes import Note, note_from, record_of
from .scopes import Caller, current_caller, key_of, standing_in
from .service import keeping_of

_FORMAT = 1
_TURNS_KEPT = 10_000
_MOST_VALUES = 1000
_LARGEST = 1_000_000
_LARGEST_SNAPSHOT = 200_000_000


@stored_as("SessionTurn")
@attrs.frozen
class SessionTurn:
    """`agent` is the path of the actor that added it."""

    role: str
    text: str
    agent: str | None
    time: float


@stored_as("Position")
@attrs.frozen
class Position:
    """Whose move it is, and how many have been made."""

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


Plan = Callable[[_Head], Awaitable[tuple[list[Change], Any]]]


class Session:
    """What the actors on one task share. Writes are made at once, and no rollback undoes them.

    In a turn, `Session.current()` is that of the message, and no other can be reached.
    """

    def __init__(self, system: System, id: str) -> None:
        key_of("a session", id)
        self.id, self._system = id, system
        self._owner = self._caller().owner("session")
        self._keeping = keeping_of(system._runtime)
        self._records, self._codec = self._keeping.records, self._keeping.codec

    def __repr__(self) -> str:
        return f"<Session {self.id!r}>"

    @classmethod
    def current(cls) -> Self:
        """Raises `ScopeError` if the message has no session."""
        (caller := current_caller()).owner("session")
        return cls(System(caller.runtime), caller.session or "")

    async def get(self, name: str, default: Any = None, *, type: Any = Any) -> Any:
        """A value of an attrs class or a dataclass needs its `type`."""
        key = key_of("a value", name)
        found = await self._read("get", {"name": name}, kinds.SESSION_VALUE, key, key)
        return self._value_in(found[0][1], name, type) if found else default

    async def values(self) -> dict[str, Any]:
        """All of them, as plain JSON."""
        found = (
            (json.loads(key), text)
            for key, text in await self._read("values", {}, kinds.SESSION_VALUE)
        )
        return {name: untagged(json.loads(text)) for name, text in found}

    async def set(self, name: str, value: object) -> None:
        """The last write wins. None removes the name."""
        self._text(name, str, "a value's name")
        kind = type(value) if is_record(type(value)) else Any
        record = Record(
            self._owner, kinds.SESSION_VALUE, key_of("a value", name), self._text(value, kind, name)
        )

        async def plan(head: _Head) -> tuple[list[Change], None]:
            head.values += (value is not None) - (await self._records.get(*record[:3]) is not None)
            if head.values > _MOST_VALUES:
                raise ValueError(f"a session holds at most {_MOST_VALUES:,} values")
            return [kinds.delete_one(*record[:3]) if value is None else record], None

        await self._write("set", {"name": name, "value": value}, type(None), plan)

    async def add_turn(self, role: str, text: str) -> None:
        """The last 10,000 are kept."""
        turn = SessionTurn(role, text, self._caller().actor, self._records.now())
        data = self._turn_text(turn)

        async def plan(head: _Head) -> tuple[list[Change], None]:
            head.turns += 1
            oldest = kinds.delete_one(
                self._owner, kinds.SESSION_TURN, f"{head.turns - _TURNS_KEPT:012}"
            )
            return [
                Record(self._owner, kinds.SESSION_TURN, f"{head.turns:012}", data),
                oldest,
            ], None

        await self._write("add_turn", {"role": role, "text": text}, type(None), plan)

    async def turns(self, limit: int = 100) -> list[SessionTurn]:
        """The last ones, in order."""
        check_count("turns: limit", limit)
        found = await self._read(
            "turns", {"limit": limit}, kinds.SESSION_TURN, limit=limit, backwards=True
        )
        return [SessionTurn(**json.loads(text)) for _, text in reversed(found)]

    async def advance(self, agent: str | None = None) -> Position:
        """Count a step, and make it the move of `agent`: by default, the caller."""
        agent = self._caller().actor if agent is None else agent

        async def plan(head: _Head) -> tuple[list[Change], Position]:
            head.position = Position(agent, head.position.step + 1)
            return [], head.position

        position: Position = await self._write("advance", {"agent": agent}, Position, plan)
        return position

    async def position(self) -> Position:
        found = await self._read("position", {}, kinds.SESSION_HEAD)
        return self._head_in(found[0][1] if found else None).position

    async def snapshot(self) -> str:
        """All of it, with its notes, as JSON."""

        async def work(_: Commit) -> str:
            records = await self._records.session.read(
                self._owner,
                [kinds.SESSION_HEAD, kinds.SESSION_TURN, kinds.SESSION_VALUE, kinds.NOTE],
            )
            snapshot = _Snapshot(
                _FORMAT,
                self._head_in(
                    next((it.data for it in records if it.kind == kinds.SESSION_HEAD), None)
                ).position,
                [SessionTurn(**kinds.parse(it)) for it in records if it.kind == kinds.SESSION_TURN],
                {json.loads(it.key): it.data for it in records if it.kind == kinds.SESSION_VALUE},
                [note_from(it) for it in records if it.kind == kinds.NOTE],
            )
            return dumps(attrs.asdict(snapshot))

        return await once(self._caller(), "session.snapshot", {}, str, work)

    async def restore(self, snapshot: str) -> None:
        """Replace all of it by a snapshot, which may be of another session or store."""
        owner, given = self._owner, self._snapshot_in(snapshot)
        records = [
            Record(owner, kinds.SESSION_VALUE, key_of("a value", name), it)
            for name, it in given.values.items()
        ]
        for number, turn in enumerate(given.turns, 1):
            records.append(
                Record(owner, kinds.SESSION_TURN, f"{number:012}", self._turn_text(turn))
            )
        records += [
            record_of(owner, attrs.evolve(it, id=self._keeping.new_id())) for it in given.notes
        ]

        async def plan(head: _Head) -> tuple[list[Change], None]:
            head.position, head.turns, head.values = (
                given.position,
                len(given.turns),
                len(given.values),
            )
            edition = Record(kinds.MEMORY, kinds.EDITION, owner, self._keeping.new_mark())
            return [*kinds.erasure_of(owner), *records, edition], None

        await self._write("restore", {"snapshot": snapshot}, type(None), plan)

    async def erase(self) -> None:
        """Delete all of it, with its notes."""

        async def work(commit: Commit) -> None:
            async with self._keeping.lock_of(self._owner):
                await commit(kinds.erasure_of(self._owner), None)

        await once(self._caller(), "session.erase", {}, type(None), work)

    def _caller(self) -> Caller:
        return standing_in(self._system, None, self.id)

    async def _read(
        self, verb: str, arguments: dict[str, Any], kind: str, *ends: str, **options: Any
    ) -> list[tuple[str, str]]:
        async def work(_: Commit) -> list[tuple[str, str]]:
            found = await self._records.session.read(self._owner, [kind], *ends, **options)
            return [(each.key, each.data) for each in found]

        return await once(self._caller(), f"session.{verb}", arguments, list[tuple[str, str]], work)

    async def _write(self, verb: str, arguments: dict[str, Any], returns: Any, plan: Plan) -> Any:
        async def work(commit: Commit) -> Any:
            async with self._keeping.lock_of(self._owner):
                while True:
                    touch = await self._keeping.touch(self._owner)
                    record = await self._records.get(self._owner, kinds.SESSION_HEAD)
                    before = Expect(
                        self._owner, kinds.SESSION_HEAD, "", None if record is None else record.data
                    )
                    changes, value = await plan(head := self._head_in(before.data))
                    after = Record(
                        self._owner, kinds.SESSION_HEAD, "", self._text(head, _Head, "the position")
                    )
                    with suppress(Conflict):  # Another process has written meanwhile.
                        await commit([before, *changes, after, *touch], value)
                        return value

        return await once(self._caller(), f"session.{verb}", arguments, returns, work)

    def _text(self, value: object, kind: Any, name: str) -> str:
        if len(text := self._codec.text_of(value, kind, f"session: {name}")) > _LARGEST:
            raise DataError(f"session: {name} is larger than {_LARGEST:,} bytes")
        return text

    def _turn_text(self, turn: SessionTurn) -> str:
        self._text((turn.role, turn.text), tuple[str, str], "a turn")
        return dumps(attrs.asdict(turn))

    def _value_in(self, text: str, name: str, kind: Any = Any) -> Any:
        return self._codec.decode(json.loads(text), kind, f"session: {name}")

    def _head_in(self, text: str | None) -> _Head:
        head: _Head = self._codec.decode(json.loads(text or "{}"), _Head, "a session")
        return head

    def _snapshot_in(self, text: str) -> _Snapshot:
        if not (isinstance(text, str) and len(text) <= _LARGEST_SNAPSHOT):
            raise ValueError(f"a snapshot is text of up to {_LARGEST_SNAPSHOT:,} characters")
        try:
            if (data := json.loads(text))["format"] > _FORMAT:
                raise ValueError("it is from a newer actorkit")
            snapshot: _Snapshot = self._codec.decode(data, _Snapshot, "it", by_hand=True)
            for name, value in snapshot.values.items():
                self._text(value, str, name)
                json.loads(value)
            if len(snapshot.turns) > _TURNS_KEPT or len(snapshot.values) > _MOST_VALUES:
                raise ValueError("it has more turns or values than a session keeps")
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise ValueError(f"this is not a session's snapshot: {error!r:.300}") from None
        return snapshot
