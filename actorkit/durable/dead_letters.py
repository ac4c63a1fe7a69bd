"""The dead letters of durable actors, which wait in the store to be sent again."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..base import DataError
from ..codec import Json, decode_error, dumps, encode_error
from ..core.events import DeadLetter
from ..core.ref import Ref
from ..core.runtime import DEAD_LETTERS_KEPT
from . import kinds
from .inbox import DurableInbox
from .revising import revise
from .store import Change, Conflict, Expect, Record
from .stored_message import StoredMessage, message_from
from .subject import Subject

if TYPE_CHECKING:
    from .storage import Storage

_OF_THE_FIRST_TRY = ("deaths", "progress", "cut", "due", "interrupted")


class DeadLetterStore:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._earlier: dict[str, Record | DeadLetter] = {}
        """Each is read when it is first wanted, which keeps the opening quick."""

    async def load(self) -> None:
        session, now = self._storage.session, self._storage.runtime.now()
        newest = await session.read("", [kinds.LETTER], limit=DEAD_LETTERS_KEPT, backwards=True)
        self._earlier = {one.key: one for one in reversed(newest) if (one.expires or now) >= now}

    def of_earlier_systems(self) -> list[DeadLetter]:
        letters = [
            self._read(one) if isinstance(one, Record) else one for one in self._earlier.values()
        ]
        self._earlier = {letter.id: letter for letter in letters}
        return letters

    def write_for(
        self, stored_message: StoredMessage, error: BaseException
    ) -> tuple[str, list[Change]]:
        storage = self._storage
        id, now = storage.new_key(), storage.runtime.now()
        expires = now + storage.retention.dead_letters
        message = {
            name: it for name, it in stored_message.fields.items() if name not in _OF_THE_FIRST_TRY
        }
        letter = {
            "path": stored_message.inbox.path,
            "time": now,
            "message": message | {"turn": stored_message.turn},
        }
        letter["error"] = encode_error(storage.codec, error)
        # What failed is tried anew. So is a wait, whose signal has been given back, unless it is
        # inside a call that will not run again.
        recorded = stored_message.journal.steps
        done = {id for id, step in recorded.items() if "value" in step.fields}
        steps = {
            id: {name: it for name, it in step.fields.items() if name != "error"}
            for id, step in recorded.items()
            # A call whose result could not be stored stays, as one that has begun.
            if ("error" not in step.fields or "took effect" in step.fields)
            and ("since" not in step.fields or done & {*step.lane})
        }
        changes: list[Change] = [Record("", kinds.LETTER, id, dumps(letter), None, expires)]
        if steps:
            changes.append(Record("", kinds.LETTER_STEPS, id, dumps(steps), None, expires))
        return id, changes

    async def retry(self, id: str) -> bool:
        """False if the store has no such letter."""
        if (record := await self._storage.get("", kinds.LETTER, id)) is None:
            return False
        ref: Ref[Any] = Ref(self._storage.runtime, kinds.parse(record)["path"])
        if ref._is_placed() and not ref._runtime.can_reach(ref.path):
            session: Any = self._storage.session  # Its node picks this up.
            await session.leave(dumps({"path": ref.path, "retry": id}), ref._runtime.now())
            self._earlier.pop(id, None)
            ref._runtime.forget_letter(id)
            return True
        if not isinstance(inbox := await ref._reach(), DurableInbox):
            raise TypeError(f"{ref.path} is no longer durable: spawn it with durable=True")
        return await self.send_to(inbox, record, [])

    async def send_to(self, inbox: DurableInbox, record: Record, more: list[Change]) -> bool:
        storage, id = self._storage, record.key
        with inbox.visited():
            steps = await storage.get("", kinds.LETTER_STEPS, id)
            if inbox.closed:
                raise storage.runtime.absent(inbox.path)
            fields = kinds.parse(record)["message"] | {"told": True, "time": storage.runtime.now()}
            if inbox.knows_id(fields.get("id")):
                del fields["id"]
            stored_message = inbox.open_stored_message(
                message_from(inbox, fields), storage.new_key(), fields
            )
            for step_id, step in ({} if steps is None else kinds.parse(steps)).items():
                stored_message.journal.restore(step_id, step, written=False)
            changes = [Expect("", kinds.LETTER, id, record.data), *more]
            changes += [
                kinds.delete_one("", kind, id) for kind in (kinds.LETTER, kinds.LETTER_STEPS)
            ]
            if stored_message.id is not None:
                changes.append(
                    kinds.delete_one(inbox.path, kinds.REPLY, kinds.reply_key(stored_message.id))
                )
            write = stored_message.journal.write(changes)
            inbox.queue_again(stored_message.message, first=False)
            try:
                await inbox.stored_or_void(stored_message, write)
            except Conflict:  # Somebody else was quicker.
                return False
        self._earlier.pop(id, None)
        storage.runtime.forget_letter(id)
        return True

    async def delete(self, subject: Subject) -> set[str]:
        """Delete the subject's stored letters, and return their ids."""
        ids: set[str] = set()

        def plan(record: Record) -> list[Change]:
            letter = kinds.parse(record)
            if not subject.owns_message(letter["path"], letter["message"]):
                return []
            ids.add(id := record.key)
            return [kinds.delete_one("", kind, id) for kind in (kinds.LETTER, kinds.LETTER_STEPS)]

        await revise(self._storage, "", kinds.LETTER, plan)
        return ids

    def forget(self, subject: Subject) -> None:
        """Take the subject's letters out of `system.dead_letters`."""
        runtime = self._storage.runtime
        for letter in [*self.of_earlier_systems(), *runtime.dead_letters]:
            is_own = subject.owns(letter.path) or subject.owns(letter.sender)
            if is_own or letter.id in subject.letters:
                self._earlier.pop(letter.id, None)
                runtime.forget_letter(letter.id)

    def _read(self, record: Record) -> DeadLetter:
        letter: Json = kinds.parse(record)
        message = letter["message"]
        return DeadLetter(
            letter["path"],
            message["handler"],
            (),
            {name: self._plain(data) for name, data in message["arguments"].items()},
            decode_error(self._storage.codec, letter["error"]),
            message.get("id"),
            message.get("origin", [None])[0],
            letter["time"],
            record.key,
        )

    def _plain(self, data: Json) -> Any:
        """Without the handler, the user's own classes are unknown, and stay JSON."""
        try:
            return self._storage.codec.decode(data, Any, "")
        except DataError:
            return data
