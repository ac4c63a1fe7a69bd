"""The seam that decides what makes the outcome of a turn final."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Awaitable
from functools import partial
from typing import TYPE_CHECKING, Literal, Protocol, TypeVar

from anyio.lowlevel import cancel_shielded_checkpoint, checkpoint

from ..base import Sliced, run_in_slices
from ..codec import Arguments, Json
from ..values import in_slices, isolate
from .checkpoints import Checkpoint
from .deduplication import SharedReply
from .message import ActorMessage
from .signals import Signal, SignalKey
from .stream import Stream

if TYPE_CHECKING:
    from .turn_loop import TurnLoop

T = TypeVar("T")

Failure = Literal["raised", "crashed", "interrupted", "stopped"]
"""How a turn that did not commit has ended. `raised` is an error that its handler declares."""


class EffectLog(Protocol):
    """Remembers what a turn has done, so that the turn repeats nothing when it runs again."""

    def note(self, name: str, value: T) -> T:
        """Return the JSON value that an earlier run noted here, or else note this value."""

    def was_done_in_earlier_run(self, name: str) -> bool:
        """Return whether an earlier run came to this point, and note that this run has."""


class CommitCondition(Protocol):
    """Something that must still hold when a turn commits, such as a lease."""

    def covers(self, message: ActorMessage | None) -> bool: ...

    def check(self) -> None: ...


class _PatientAsker:
    """An asker that never leaves, so that the message is not withdrawn and keeps its id."""

    told = False

    def succeed(self, value: object) -> None: ...

    def fail(self, error: BaseException) -> None: ...

    def abandoned(self) -> bool:
        return False


class Committer:
    """Keeps the outcomes of an actor's turns in memory. Each `TurnLoop` has one committer.

    In memory, a commit is only a copy into `Checkpoints`. The turn loop makes a small one directly.
    This class handles large copies, failed turns, and what else `ExternalCommitter` changes.
    """

    __slots__ = ("turn_loop", "is_copying", "_unfinished_abort")

    def __init__(self, turn_loop: TurnLoop) -> None:
        self.turn_loop = turn_loop
        self.is_copying = False
        """The handler has ended, and only the copy of a large scratchpad is left of the turn."""
        self._unfinished_abort: Sliced[None] | None = None

    @property
    def effect_log(self) -> EffectLog | None:
        """The log of the turn in progress, if that turn can run again."""
        return None

    async def commit_in_slices(self, message: ActorMessage) -> None:
        """Commit a large scratchpad. As with a small one, nothing can cut off the turn any more."""
        self.turn_loop.deadline.at = math.inf
        work = self._copying(message, self._commit_large(message))
        await run_in_slices(work, cancel_shielded_checkpoint)

    def _commit_large(self, message: ActorMessage) -> Sliced[None]:
        turn_loop, checkpoints = self.turn_loop, self.turn_loop.checkpoints
        prepare = partial(checkpoints.prepare, message.handler.name)
        saved = yield from turn_loop.read_scratchpad(prepare)
        turn_loop.check_commit_conditions()  # A lease may have run out during the copy.
        checkpoints.keep(saved)

    def _copying(self, message: ActorMessage, work: Sliced[None]) -> Sliced[None]:
        """Do the work, and meanwhile keep interruptions and departing askers away from the turn."""
        shared = message.reply if isinstance(message.reply, SharedReply) else None
        if shared is not None:
            shared.askers.append(_PatientAsker())
        self.is_copying = True
        try:
            yield from work
        finally:
            self.is_copying = False
            if shared is not None:
                shared.askers = [it for it in shared.askers if type(it) is not _PatientAsker]

    async def wait_until_copied(self) -> None:
        """A reader must see the changes of a handler that has ended, however large they are."""
        if self.is_copying and (message := self.turn_loop.message) is not None:
            await self.turn_loop.wait_for_end_of(message)

    def abort(self, message: ActorMessage, outcome: Failure, error: BaseException) -> None:
        """Undo a failed turn, and give the error to its asker or to the dead letters.

        If the turn loop still has its message afterwards, it must await `finish_abort`.
        """
        work = self._abort(message, outcome, error)
        next(work, None)
        if self.turn_loop.message is not None:
            self._unfinished_abort = work

    async def finish_abort(self) -> None:
        """Do the part of the last `abort`, if any, that has to wait. This must not fail."""
        if (work := self._unfinished_abort) is not None:
            try:
                # No shield holds back asyncio's own `Task.cancel`.
                await run_in_slices(work, cancel_shielded_checkpoint, must_finish=True)
            finally:
                self._unfinished_abort = None

    def _abort(self, message: ActorMessage, outcome: Failure, error: BaseException) -> Sliced[None]:
        turn_loop, reply, has_crashed = self.turn_loop, message.reply, outcome == "crashed"
        if outcome == "stopped":  # The turn is rolled back, so its message id may be used again.
            turn_loop.inbox.forget_id(message)
        must_commit = outcome in message.handler.commits_if
        if not (must_commit and (yield from self._commit_failed_turn(message))):
            yield from self._copying(message, turn_loop.roll_back())
        turn_loop.release(message)
        turn_loop.report(message, outcome, error)
        if (reply is None or reply.told) and outcome != "interrupted":
            turn_loop.runtime.add_dead_letter(turn_loop.path, message, error, logged=has_crashed)
        if reply is not None:
            reply.fail(turn_loop.crash_error(message, error) if has_crashed else error)
        turn_loop.inbox.notify()

    def _commit_failed_turn(self, message: ActorMessage) -> Sliced[bool]:
        turn_loop, name = self.turn_loop, message.handler.name
        try:
            turn_loop.check_commit_conditions()
            if not turn_loop.checkpoints.commit_if_small(name, turn_loop.actor.scratchpad):
                yield from self._copying(message, self._commit_large(message))
        except Exception as error:
            turn_loop.end(error)
            return False
        return True

    def interrupt(self) -> None:
        if not self.is_copying:
            self.turn_loop.cancel_as_interrupted()

    def on_pause(self) -> None:
        """Called when the turn begins to wait for nothing but signals."""

    async def wait_for(self, key: SignalKey, signal: Signal[T], timeout: float | None) -> object:
        """Take a signal. A rollback gives it back."""
        turn_loop = self.turn_loop
        value = await turn_loop.inbox.signals.take(key, turn_loop.wait_node, timeout)
        turn_loop.taken_signals += ((key, value),)
        return isolate(value)

    async def list_checkpoints(self) -> list[Checkpoint]:
        checkpoints = self.turn_loop.checkpoints  # The loop drops them if the actor stops.
        await self.wait_until_copied()
        return await run_in_slices(in_slices(checkpoints.list), checkpoint)

    async def scratchpad_at(self, checkpoint_id: int) -> object:
        work = in_slices(self.turn_loop.checkpoints.restore, checkpoint_id)
        return await run_in_slices(work, checkpoint)

    def write_ledger(self, key: str, value: Json) -> None:
        """Set a value that is kept beside the scratchpad, and that no rollback undoes."""
        self.turn_loop.ledger = (self.turn_loop.ledger or {}) | {key: value}

    def push_chunk(self, chunk: object) -> None:
        """Add a chunk to the stream of the turn in progress, from any task, without waiting."""
        if (reader := self._reader_for(chunk)) is not None:
            reader.push(chunk)

    async def send_chunk(self, chunk: object) -> None:
        """Add a chunk, and wait until the reader wants the next. A handler's `yield` does this."""
        if (reader := self._reader_for(chunk)) is not None:
            await reader.send(self.turn_loop.wait_node, chunk)
        else:
            await self.turn_loop.runtime.loop.checkpoint()

    def _reader_for(self, chunk: object) -> Stream[object] | None:
        message = self.turn_loop.message
        reply = None if message is None else message.reply
        stream = reply.askers[0] if isinstance(reply, SharedReply) else reply
        assert isinstance(stream, Stream)
        return stream


class ExternalCommitter(Committer, ABC):
    """A committer that must wait for something outside the process before a turn is final.

    For each turn, the loop awaits `begin`, `run` and `commit`. If any of them fails, the loop calls
    `abort`, and then awaits `finish_abort`.
    """

    __slots__ = ()

    @abstractmethod
    async def begin(self, message: ActorMessage) -> Arguments | None:
        """Prepare the turn. Return the arguments for its handler, or None if it must not run."""

    @abstractmethod
    async def run(self, message: ActorMessage, handler_call: Awaitable[T]) -> T:
        """Await the handler, and return its result."""

    def check_result(self, message: ActorMessage, result: object) -> None:
        """Raise an error to refuse a result before the loop copies it for the asker."""

    @abstractmethod
    async def commit(self, message: ActorMessage, result: object) -> bool:
        """Make the result and the scratchpad final. Return False if the turn must be aborted."""

    @abstractmethod
    async def wait_until_ready(self) -> None:
        """Wait until the next turn may begin. It is awaited at the start and after an abort."""

    @abstractmethod
    def on_idle(self) -> None:
        """Called when the mailbox is empty."""
