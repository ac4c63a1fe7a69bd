"""Answers the queries for a transcript and for the updates after it. Neither takes a turn."""

from __future__ import annotations

import sys
from contextlib import nullcontext
from typing import Any

import anyio
import attrs

from supervisors.lowlevel import Node

from ...base import stored_as
from ...core import ActorCell, ActorMessage, TurnLoop, children_of, router_of
from ...durable import DurableInbox, StoredMessage
from ...journal import journal_of
from ..conversation import ids_below
from ..errors import BadRequest, UnknownMessage
from ..result import Result
from ..sessions import oldest_use, session_of_query
from ..tooling.rendering import json_values
from .feed import Feed, Followed, feed_of, is_rerun, prompt_of
from .pending import pending_approvals
from .steering import waiting_steering
from .updates import Transcript, Update, WorkerUpdate

MAX_LIMIT = 10_000

_MAX_CATCH_UP_SECONDS = 2
_CATCH_UP_INTERVAL = 0.002
# How often a follower of a sleeping member checks that the member still belongs to this node.
_OWNER_INTERVAL = 5


@stored_as("Updates")
@attrs.frozen
class Updates:
    """One answer to a follower, with the position from which it asks next. It may have no items."""

    epoch: str | None = None
    position: int = 0
    items: list[Transcript | Update] = attrs.Factory(list)


def parse_id(message_id: object) -> int:
    if not (isinstance(message_id, str) and message_id.isdecimal() and len(message_id) <= 12):
        raise UnknownMessage(f"{message_id!r:.100} is not the id of a message in the conversation")
    return int(message_id)


def check_limit(limit: object) -> None:
    if not (isinstance(limit, int) and 0 <= limit <= MAX_LIMIT):
        raise BadRequest(f"limit is a count of at most {MAX_LIMIT:,}, not {limit!r:.100}")


async def read_transcript(
    cell: ActorCell, limit: int, before: str | None, *, is_for_follower: bool = False
) -> Updates:
    """Return the transcript, with the position in the feed at which it was taken."""
    check_limit(limit)
    end, session = sys.maxsize if before is None else parse_id(before), session_of_query()
    await wait_for_catch_up(cell)
    turn_loop = cell.turn_loop
    actor: Any = turn_loop.actor
    feed, conversation = feed_of(actor), actor._actorkit_conversation()
    feed.is_followed |= is_for_follower
    message = _turn_in_progress(turn_loop)
    is_running = message is not None and feed.is_run(message) and message.session == session
    if feed.run is not None and is_running:
        context = feed.run.context
        ranges, held, files = ids_below(context.transcript, end), context.messages, context.files()
    else:
        saved = conversation.state_of(session, oldest_use(turn_loop))
        ranges, files = ids_below(saved.transcript, end), conversation.files
        held = conversation.latest_messages(saved, ranges, limit)
    current = [message] if message and not feed.has_taken_prompt else []
    waiting = [*current, *(it for it in turn_loop.inbox.mailbox.queued() if it is not message)]
    prompts = [prompt_of(each) for each in waiting if each.session == session and _is_wanted(each)]
    state = Transcript(
        [],
        "".join(feed.partial) if is_running else "",
        [*waiting_steering(turn_loop, session), *filter(None, prompts)],
        [*pending_approvals(cell)] if is_running else [],
        is_running,
        *((None, None) if is_running else feed.error_in(session)),
    )
    epoch, position = feed.epoch, feed.position
    # Nothing above waits, so the transcript and the position agree.
    messages = await feed.archive.read_transcript(ranges, held, files, limit)
    return Updates(epoch, position, [attrs.evolve(state, messages=messages)])


def _is_wanted(message: ActorMessage) -> bool:
    return message.reply is None or not message.reply.abandoned()


def _turn_in_progress(turn_loop: TurnLoop) -> ActorMessage | None:
    """Return the message of the running turn, or of a turn that was cut off and will run next."""
    inbox = turn_loop.inbox
    stored = inbox.next_to_run() if isinstance(inbox, DurableInbox) else None
    return turn_loop.message if stored is None else stored.message


async def wait_for_catch_up(cell: ActorCell) -> None:
    """After a restart, wait while the run in progress is rebuilt from its recorded calls."""
    inbox = cell.turn_loop.inbox
    if _is_catching_up(cell):
        with inbox.kept_awake() if isinstance(inbox, DurableInbox) else nullcontext():
            with anyio.move_on_after(_MAX_CATCH_UP_SECONDS):
                while _is_catching_up(cell) and not inbox.closed:  # noqa: ASYNC110 (no event marks it)
                    await anyio.sleep(_CATCH_UP_INTERVAL)
    if inbox.closed:
        raise inbox.runtime.absent(inbox.path)
    if isinstance(feed := cell.turn_loop.observer, Feed) and feed.run_message is not None:
        feed.has_caught_up = True  # If the limit has passed, later queries do not wait again.


def _is_catching_up(node: Node) -> bool:
    if not isinstance(node, ActorCell) or not node.turn_loop.inbox.durable:
        return False
    turn_loop, feed = node.turn_loop, node.turn_loop.observer
    if (message := _turn_in_progress(turn_loop)) is None:
        return False
    if (journal := journal_of(turn_loop)) is None:  # The handler has not begun, or has ended.
        stored = message.reply
        has_ended = isinstance(feed, Feed) and message is feed.run_message
        return isinstance(stored, StoredMessage) and stored.has_begun() and not has_ended
    if not is_rerun(message) or (isinstance(feed, Feed) and feed.has_caught_up):
        return False
    if isinstance(feed, Feed) and feed.run is not None:
        return feed.run.is_catching_up() or any(map(_is_catching_up, children_of(node)))
    return any(journal.reachable_results()) and not turn_loop.wait_node.paused


async def read_updates(actor: Followed, epoch: str | None, position: int, limit: int) -> Updates:
    """Wait for the updates after the position. A sleeping member is not kept awake meanwhile."""
    feed, session = feed_of(actor), session_of_query()
    if feed.epoch != epoch or feed.read(session, position) is None:
        return await _start_again(actor, epoch, position, limit)
    runtime, path = actor._actorkit_cell.turn_loop.runtime, actor._actorkit_cell.path
    while (found := feed.read(session, position)) is not None:
        updates, position = found
        if updates:
            return Updates(epoch, position, [*updates])
        if feed.turn_loop is not None:
            await feed.changed()
        elif router_of(runtime).activator.can_activate(path):
            with anyio.move_on_after(_OWNER_INTERVAL):
                await feed.changed()
        else:
            raise runtime.absent(path)
    return Updates(epoch, position)  # The actor may be asleep, so the follower must ask again.


async def _start_again(actor: Followed, epoch: str | None, position: int, limit: int) -> Updates:
    """Return a new transcript, and the results that the follower would miss by skipping to it."""
    feed, session = feed_of(actor), session_of_query()
    updates = await read_transcript(actor._actorkit_cell, limit, None, is_for_follower=True)
    [transcript] = updates.items
    assert isinstance(transcript, Transcript)
    results = feed.results(session, position, updates.position) if feed.epoch == epoch else []
    is_of_a_later_run = transcript.running or transcript.error is not None
    items: list[Transcript | Update] = (
        [*results, transcript] if is_of_a_later_run else [transcript, *results]
    )
    return attrs.evolve(updates, items=items)


def with_json_outputs(updates: Updates) -> Updates:
    """Replace typed outputs by JSON values, because another node cannot be told their class."""
    return attrs.evolve(updates, items=[*map(_as_json, updates.items)])


def _as_json(update: Transcript | Update) -> Transcript | Update:
    if isinstance(update, WorkerUpdate) and isinstance(update.update, Result):
        return WorkerUpdate(update.agent, _with_json_output(update.update))
    return _with_json_output(update) if isinstance(update, Result) else update


def _with_json_output(result: Result[Any]) -> Result[Any]:
    return attrs.evolve(result, output=json_values(result.output))
