"""Interrupts a message of a durable actor, so that no stop or kill can bring the message back."""

from __future__ import annotations

from contextlib import suppress

from ..base import ActorStopped, StoreError
from ..codec import encode_error
from ..core import children_of
from ..journal import works_for_parent
from .stored_message import StoredMessage


async def interrupt_message(stored: StoredMessage) -> bool:
    """Interrupt a running or waiting message. Return False if it is too late for that."""
    is_running = stored.message.consumer is not None
    if stored.record.forward is not None or (stored.is_ending and not is_running):
        return False
    if is_running or stored.must_catch_up():
        await _interrupt_turn(stored)
    elif not await _interrupt_queued(stored):
        return False
    await _interrupt_orphans(stored)
    return True


async def _interrupt_turn(stored: StoredMessage) -> None:
    stored.mark_interrupted()
    inbox, turn_loop, message = stored.inbox, stored.inbox.turn_loop, stored.message
    with inbox.kept_awake():
        # If the message is next in line, its turn catches up and ends by itself.
        while stored in inbox.stored_messages and not (
            inbox.closed or turn_loop.message or inbox.committer.is_stalled()
        ):
            await inbox.changed()
        if message.consumer is not None:
            turn_loop.interrupt()
            await turn_loop.wait_for_end_of(message)
        if stored in inbox.stored_messages and stored.is_stored:
            # The turn has not ended, so the interruption must be stored before we return.
            await stored.last_write.wait()


async def _interrupt_queued(stored: StoredMessage) -> bool:
    inbox = stored.inbox
    if not inbox.remove_queued(stored.message):
        return False
    error = inbox.interrupted_before(stored.message)
    reply = stored.reply_record(error=encode_error(inbox.storage.codec, error))

    def ended(failure: StoreError | None) -> None:
        if failure is None:
            inbox.close_with_error(stored, error, reply)
        elif inbox.closed:  # The stop has left this message's askers to this write.
            inbox.undeliverable(stored.message, inbox.stopped_before(stored.message))
        elif not stored.is_refused:
            inbox.queue_again(stored.with_remaining_delay(), first=False)

    write = stored.write_outcome(reply)
    write.then(ended)
    with inbox.kept_awake():
        await write.wait()
    return True


async def _interrupt_orphans(interrupted: StoredMessage) -> None:
    """Interrupt the work that the actor's children were doing for turns that are over."""
    parent = interrupted.inbox
    for child in children_of(parent.node):
        inbox = parent.runtime.inboxes.get(child.path)
        if isinstance(inbox, type(parent)) and works_for_parent(inbox, parent):
            for stored in [each for each in inbox.stored_messages if inbox.is_orphaned(each)]:
                with suppress(ActorStopped):
                    await inbox.interrupt(stored.id)
