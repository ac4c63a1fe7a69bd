"""Stores the dead letters of durable actors, so that the messages can be sent again."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

import attrs
from anyio.lowlevel import checkpoint

from ..base import DataError, Sliced, SliceMeter, StoreError, run_in_slices
from ..codec import Json, decode_error, dumps, encode_error
from ..core import DEAD_LETTERS_KEPT, ActorMessage, DeadLetter, Ref, Runtime
from ..journal import Step, aliases_before_next_steps
from ..store import ABSENT, Change, Conflict, Expect, Record, kinds
from .inbox import DurableInbox
from .message_records import MessageRecord, message_from
from .storage import Storage, storage_for, update_records
from .stored_message import StoredMessage
from .subject import Subject

_JSON = json.JSONDecoder()
_PUNCTUATION = re.compile(r"\s*(.?)\s*")


def letter_record(
    storage: Storage, id: str, path: str, message: Json, error: BaseException
) -> Record:
    now, encoded = storage.runtime.now(), encode_error(storage.codec, error)
    data = dumps({"path": path, "time": now, "message": message, "error": encoded})
    expires = now + kinds.LETTER.seconds_kept(storage.retention)
    return Record(kinds.SYSTEM, kinds.LETTER, id, data, None, expires)


def dead_letter_for(
    stored: StoredMessage, error: BaseException
) -> Sliced[tuple[str, list[Change]]]:
    """Return the id of a new dead letter, and the records of the letter and of its steps."""
    storage, recorded = stored.inbox.storage, stored.journal.steps
    message_record = attrs.evolve(
        stored.record,
        turn=stored.turn,
        due=None,
        cut=False,
        interrupted=False,
        deaths=None,
        progress=0,
        timer=None,
        every=None,
    )
    letter = letter_record(
        storage, storage.new_key(), stored.inbox.path, message_record.to_json(), error
    )
    # A retry repeats each failed call, unless the call took effect and only its result could not be
    # stored. The failed turn gave its signals back, so a retry also repeats each `wait_for` that is
    # not inside a finished call.
    meter, kept, latest = SliceMeter(), list[Step](), dict[str, int]()
    for step in [*recorded.values()]:
        is_in_a_finished_call = any(
            recorded[id].value is not ABSENT for id in step.lane if id in recorded
        )
        if (step.error is ABSENT or step.took_effect) and (
            step.since is None or is_in_a_finished_call
        ):
            kept.append(step)
            latest[step.digest] = max(latest.get(step.digest, 0), step.occurrence)
        if meter.is_full_after():
            yield
    members: list[str] = []
    for step in kept:
        aliases = aliases_before_next_steps(step, latest)
        text = dumps(attrs.evolve(step, error=ABSENT, aliases=aliases).to_json())
        members.append(f"{',' if members else '{'}{dumps(step.id)}:{text}")
        if meter.is_full_after(len(text)):
            yield
    steps = "".join([*members, "}"])  # The text may have many megabytes, so it is copied only once.
    step_records = [letter._replace(kind=kinds.LETTER_STEPS, data=steps)] if members else []
    return letter.key, [letter, *step_records]


def _restore_steps(stored: StoredMessage, steps: Record) -> Sliced[list[Change]]:
    """Fill the message's journal from a dead letter's steps, and return the journal's records."""
    meter, records = SliceMeter(), list[Change]()
    try:
        for id, step, text in _members_of(steps.data):
            stored.journal.restore(id, step)
            records.append(Record(stored.inbox.path, kinds.STEP, f"{stored.turn}/{id}", text))
            if meter.is_full_after(len(text)):
                yield
    except (ValueError, TypeError, AttributeError) as error:
        title = f"the steps of the dead letter {steps.key}"
        raise StoreError(f"the store is corrupt: {title} are malformed") from error
    return records


def _members_of(text: str) -> Iterator[tuple[str, Json, str]]:
    """Parse a JSON object one member at a time. Yield each name, value and text of the value."""

    def skip(allowed: str, index: int) -> tuple[str, int]:
        found = _PUNCTUATION.match(text, index)
        if found is None or not found[1] or found[1] not in allowed:
            raise ValueError(f"expected one of {allowed!r} at character {index}")
        return found[1], found.end()

    mark, index = skip("{", 0)
    while mark != "}" and not text.startswith("}", index):
        name, index = _JSON.raw_decode(text, index)
        _, start = skip(":", index)
        value, end = _JSON.raw_decode(text, start)
        yield name, value, text[start:end]
        mark, index = skip(",}", end)


def _deletes(id: str) -> list[Change]:
    return [kinds.delete_one(kinds.SYSTEM, kind, id) for kind in (kinds.LETTER, kinds.LETTER_STEPS)]


class DeadLetterStore:
    def __init__(self, runtime: Runtime) -> None:
        self._storage = storage_for(runtime, "a dead letter")
        self._from_earlier_systems: dict[str, Record | DeadLetter] = {}
        """Each letter is decoded at its first use, so that a system opens quickly."""

    async def load(self) -> None:
        session, now = self._storage.session, self._storage.runtime.now()
        newest = await session.read(
            kinds.SYSTEM, [kinds.LETTER], limit=DEAD_LETTERS_KEPT, backwards=True
        )
        self._from_earlier_systems = {
            it.key: it for it in reversed(newest) if (it.expires or now) >= now
        }

    def of_earlier_systems(self) -> list[DeadLetter]:
        letters = [
            self._decode(it) if isinstance(it, Record) else it
            for it in self._from_earlier_systems.values()
        ]
        self._from_earlier_systems = {letter.id: letter for letter in letters}
        return letters

    def announce(self, record: Record, cause: ActorMessage) -> None:
        """List a letter that has just been stored for a message that exists only as a record."""
        self._storage.runtime.list_dead_letter(self._decode(record), cause, logged=False)

    async def retry(self, id: str) -> bool:
        """Send a dead letter again. Return False if the store has no such letter."""
        if (record := await self._storage.get(kinds.SYSTEM, kinds.LETTER, id)) is None:
            return False
        ref: Ref[object] = Ref(self._storage.runtime, kinds.parse(record)["path"])
        if ref._is_placed() and not ref._router.can_reach(ref.path):
            # The node that runs the actor will carry out this request.
            await self._storage.session.put_request(
                dumps({"path": ref.path, "retry": id}), ref._runtime.now()
            )
            self._unlist(id)
            return True
        if isinstance(inbox := await ref._reach(), DurableInbox):
            return await self.send_to(inbox, record, [])
        message = MessageRecord.from_json(kinds.parse(record)["message"])
        if message.turn is not None:
            raise TypeError(f"{ref.path} is no longer durable: spawn it with durable=True")
        # The message never had a turn. A durable actor has failed to forward it to a plain actor.
        await inbox.send(message_from(inbox, message))
        await self._storage.writer.write(_deletes(id)).wait()
        self._unlist(id)
        return True

    async def send_to(
        self, inbox: DurableInbox, record: Record, other_changes: list[Change]
    ) -> bool:
        storage, id = self._storage, record.key
        with inbox.kept_awake():
            steps = await storage.get(kinds.SYSTEM, kinds.LETTER_STEPS, id)
            message_record = MessageRecord.from_json(kinds.parse(record)["message"])
            message_record.told, message_record.time = True, storage.runtime.now()
            message = message_from(inbox, message_record)
            stored = StoredMessage(inbox, message, storage.new_key(), message_record)
            step_records: list[Change] = []
            if steps is not None:
                # The inbox does not know the message yet, so a cancellation leaves no trace.
                step_records = await run_in_slices(_restore_steps(stored, steps), checkpoint)
            if inbox.closed:
                raise storage.runtime.absent(inbox.path)
            if stored.id is not None and inbox.ids.unfinished(stored.id) is not None:
                stored.id = message_record.id = None
                message.options = attrs.evolve(message.options, message_id=None)
            inbox.register_stored_message(stored)
            changes = [
                Expect(kinds.SYSTEM, kinds.LETTER, id, record.data),
                *other_changes,
                *_deletes(id),
            ]
            if stored.id is not None:
                changes.append(
                    kinds.delete_one(inbox.path, kinds.REPLY, kinds.reply_key(stored.id))
                )
            write = stored.write([*changes, *step_records])
            inbox.queue_again(stored.message, first=False)
            try:
                await inbox.wait_until_stored(stored, write)
            except Conflict:  # Another caller has already sent the letter.
                return False
        self._unlist(id)
        return True

    async def delete(self, subject: Subject) -> set[str]:
        """Delete the subject's stored letters, and return their ids."""
        ids: set[str] = set()

        def plan(record: Record) -> list[Change]:
            letter = kinds.parse(record)
            if not subject.owns_message(letter["path"], letter["message"]):
                return []
            ids.add(record.key)
            return _deletes(record.key)

        await update_records(self._storage, kinds.SYSTEM, kinds.LETTER, plan)
        return ids

    def forget(self, subject: Subject) -> None:
        """Take the subject's letters out of `system.dead_letters`."""
        for letter in [*self.of_earlier_systems(), *self._storage.runtime.dead_letters]:
            if (
                subject.owns(letter.path)
                or subject.owns(letter.sender)
                or letter.id in subject.letters
            ):
                self._unlist(letter.id)

    def _unlist(self, id: str) -> None:
        self._from_earlier_systems.pop(id, None)
        self._storage.runtime.remove_dead_letter(id)

    def _decode(self, record: Record) -> DeadLetter:
        letter: Json = kinds.parse(record)
        message = MessageRecord.from_json(letter["message"])
        return DeadLetter(
            letter["path"],
            message.handler,
            (),
            {name: self._decode_untyped(data) for name, data in message.arguments.items()},
            decode_error(self._storage.codec, letter["error"]),
            message.id,
            message.sender,
            letter["time"],
            record.key,
        )

    def _decode_untyped(self, data: Json) -> object:
        """Without the handler, the user's own classes are unknown, so their values stay JSON."""
        try:
            return self._storage.codec.decode(data, Any, "")
        except DataError:
            return data
