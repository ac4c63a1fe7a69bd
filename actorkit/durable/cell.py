"""The supervised node of a durable actor. Its first incarnation loads the actor from the store."""

from __future__ import annotations

import math
from contextlib import suppress

from anyio.lowlevel import cancel_shielded_checkpoint

from supervisors.lowlevel import Incarnation, Restart

from ..base import DataError, Sliced, SliceMeter, StoreError, let_others_run, run_in_slices
from ..core import ActorCell, ActorClassInfo, Checkpoints, Factory, scratchpad_type_of
from ..store import RecordsByKind, kinds, read_all
from ..values import isolate, snapshot, with_pauses
from .committer import StoreCommitter
from .external_requests import ExternalRequests
from .inbox import DurableInbox
from .paths import member_key
from .recovery import MessageRecovery
from .signals import StoredSignal, signal_key
from .stored_scratchpad import StoredScratchpad

_FINISHED = object()


class DurableActorCell(ActorCell):
    __slots__ = ("inbox",)

    committer_class = StoreCommitter

    def __init__(
        self,
        inbox: DurableInbox,
        factory: Factory,
        restart: Restart,
        shutdown: float,
        startup: float,
    ) -> None:
        super().__init__(inbox, inbox.path, factory, restart, shutdown, startup)
        self.inbox = inbox

    @property
    def committer(self) -> StoreCommitter:
        assert isinstance(self.turn_loop.committer, StoreCommitter)
        return self.turn_loop.committer

    def prepare(self, incarnation: Incarnation) -> None:
        if self.has_started:
            super().prepare(incarnation)
        else:
            self._make_actor()
            self.inbox.storage.running.add(self.path)

    async def run(self, incarnation: Incarnation) -> None:
        if not self.has_started:
            with kinds.reading(self.path):
                await self._load()
        await super().run(incarnation)

    def on_terminated(self) -> None:
        super().on_terminated()
        inbox = self.inbox
        # A child that was refused because its name was taken never owned the path.
        if self.parent is not None:
            inbox.storage.running.discard(self.path)
        if inbox.family is not None:
            inbox.family.member_terminated(inbox)
        elif inbox.family_above is not None:
            inbox.family_above.child_terminated(inbox)

    def _make_actor(self) -> ActorClassInfo:
        class_info, actor = super()._make_actor(), self.turn_loop.actor
        if self.inbox.family is not None:
            if hasattr(actor, "key"):
                raise TypeError(f"{self.path}: a member's key is set for it: rename your `key`")
            actor.key = member_key(self.name)  # type: ignore[attr-defined]
        return class_info

    def _become_ready(self, incarnation: Incarnation) -> None:
        super()._become_ready(incarnation)
        self.inbox.notify()

    async def _lifespan_entered(self) -> None:
        await super()._lifespan_entered()
        committer = self.committer
        committer.has_unsaved_checkpoint |= self.turn_loop.actor._actorkit_class_info.has_lifespan
        # A member that is only queried must leave nothing in the store.
        if committer.has_unsaved_checkpoint and self.inbox.family is None:
            # The next turn tries again, and reports the error.
            with suppress(StoreError, DataError):
                await committer.save_checkpoint()

    async def _load(self) -> None:
        """Load the actor. Its inbox does not open, and nothing is written, until all is decoded."""
        inbox = self.inbox
        await inbox.storage.writer.settled()
        records = await read_all(inbox.storage.session, self.path, kinds.OF_AN_ACTOR)
        # Even an actor that is being stopped may run its lifespan, which needs its state.
        await run_in_slices(with_pauses(self._load_state(records)), self._pause_start)
        recovery, is_loaded = MessageRecovery(inbox), False
        try:
            is_loaded = await self._run_unless_stopped(self._load_work(records, recovery))
        finally:
            if not is_loaded:
                inbox.forget_loaded_messages()
        if not is_loaded:
            return
        self._open_inbox()
        if inbox.next_delay_end() < math.inf:
            inbox.delays.set_alarm()
        if inbox.family is not None:
            inbox.family.member_opened(inbox)
        await run_in_slices(recovery.resume_tasks(), cancel_shielded_checkpoint)
        # Deliver waiting signals now, before a resumed turn finds that its wait has timed out.
        await inbox.runtime.service(ExternalRequests).deliver_to(inbox)

    async def _run_unless_stopped(self, work: Sliced[None]) -> bool:
        """Run the work in slices, and return False if the actor is stopped before its end."""
        while not self.terminating:
            if next(work, _FINISHED) is _FINISHED:
                return True
            await let_others_run(self._pause_start)
        return False

    def _load_state(self, records: RecordsByKind) -> Sliced[None]:
        yield from self._load_scratchpad(records)
        meter, ledger = SliceMeter(), {}
        for record in records[kinds.LEDGER]:
            ledger[record.key] = kinds.parse(record)
            if meter.is_full_after(len(record.data)):
                yield
        self.turn_loop.ledger = ledger or None

    def _load_work(self, records: RecordsByKind, recovery: MessageRecovery) -> Sliced[None]:
        inbox, meter = self.inbox, SliceMeter()
        for record in records[kinds.SIGNAL]:
            data = kinds.parse(record)
            key = signal_key(inbox.storage.codec, self.path, data)
            inbox.signals.keep(key, StoredSignal(record.key, data["value"]))
            if meter.is_full_after(len(record.data)):
                yield
        yield from recovery.queue_messages(records[kinds.MESSAGE], records[kinds.STEP])

    def _load_scratchpad(self, records: RecordsByKind) -> Sliced[None]:
        actor, committer = self.turn_loop.actor, self.committer
        scratchpad_type, version = scratchpad_type_of(actor), actor._actorkit_class_info.version
        stored = StoredScratchpad(self.inbox.storage.codec, self.path, scratchpad_type, version)
        committer.stored_scratchpad = stored
        if (loaded := (yield from stored.load(records, actor.upgrade))) is not None:
            actor.scratchpad = loaded.scratchpad
        elif self._must_copy:
            stored.check_size(actor.scratchpad)
            actor.scratchpad = isolate(actor.scratchpad)
        self._must_copy = False
        self.turn_loop.checkpoints = Checkpoints(self.path, snapshot(actor.scratchpad), stored.id)
        if loaded is None or loaded.differs_from_store:
            # This raises now if no turn could commit the scratchpad.
            yield from stored.amend_checkpoint(actor.scratchpad)
            committer.has_unsaved_checkpoint = True
