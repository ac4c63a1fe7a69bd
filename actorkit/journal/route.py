"""Records and replays the messages and signals that a durable turn sends.

If the receiver is durable, the message and the sender's step are stored in one transaction.
"""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TypeVar

import attrs

from ..base import ActorStopped
from ..codec import Arguments, arguments_by_name, result_type
from ..core import (
    LOCAL_ROUTE,
    Chunks,
    Handler,
    Inbox,
    Method,
    Ref,
    Route,
    Signal,
    SignalKey,
    declaration_of,
    is_about_to_stop,
    router_of,
)
from ..store import kinds
from .journal import Journal
from .send_options import DURABLE_ASK_PREFIX, stored_with
from .step import Step
from .streams import JournalingStream, JournalReplayStream

T = TypeVar("T")


class JournalRoute(Route):
    """Answers from the journal if the send has a finished record, or else sends and records."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal

    async def tell(self, ref: Ref[object], method: Method, arguments: Arguments) -> None:
        step, _ = await self._match("tell", ref, method, arguments)

        async def send() -> None:
            route, next_ref = await self._next_hop(ref, step, keeps_reply=False)
            await route.tell(next_ref, method, arguments)

        await self._journal.run(step, send, None)

    async def ask(self, ref: Ref[object], method: Method, arguments: Arguments) -> object:
        step, handler = await self._match("ask", ref, method, arguments)

        async def send() -> object:
            route, next_ref = await self._next_hop(ref, step, keeps_reply=handler.kind != "query")
            return await route.ask(next_ref, method, arguments)

        try:
            return await self._journal.run(step, send, result_type(method), handler.raises)
        finally:
            self._delete_reply_at_turn_end(ref, step)

    async def signal(self, ref: Ref[object], key: SignalKey, signal: Signal[T], value: T) -> None:
        step = await self._journal.match_call(f"signal {ref.path}.{signal.name}", key[1], value)

        async def send() -> None:
            route, next_ref = await self._next_hop(ref, step, keeps_reply=False, patience=0)
            await route.signal(next_ref, key, signal, value)

        await self._journal.run(step, send, None)

    @asynccontextmanager
    async def stream(
        self, ref: Ref[object], method: Method, arguments: Arguments
    ) -> AsyncIterator[Chunks[object]]:
        step, handler = await self._match("stream", ref, method, arguments)
        if step.finished:
            yield JournalReplayStream(step, handler)
            return
        await self._journal.check_new_call_allowed()
        route, next_ref = await self._next_hop(ref, step, keeps_reply=True)
        opening = route.stream(next_ref, method, arguments)
        try:
            async with opening as live:
                yield (chunks := JournalingStream(step, handler, live))
                if not step.finished:
                    await chunks.finish(left_early=True)
        finally:
            self._delete_reply_at_turn_end(ref, step)

    async def _match(
        self, verb: str, ref: Ref[object], method: Method, arguments: Arguments
    ) -> tuple[Step, Handler]:
        if (handler := declaration_of(method)) is None:
            raise (await ref._reach()).misuse(method)
        handler.check_call(ref.path, *arguments)
        given = arguments_by_name(handler.function, ((None, *arguments[0]), arguments[1]))
        given = dict(list(given.items())[1:])
        # A message is still the same message if a deploy changes a setting, such as a budget.
        identifying = {
            key: it for key, it in given.items() if not hasattr(type(it), "_actorkit_is_a_setting")
        }
        if ref._options.timer is not None:
            identifying["$timer"] = ref._options.timer
        journal, prefix = self._journal, f"{verb} {ref.path}."
        call = journal.identify(prefix + handler.name, identifying)
        step = await journal.claim(call)
        for alias in handler.aliases:
            step = step or await journal.claim(journal.identify(prefix + alias, identifying))
        if step is None and journal.has_format_1_steps:
            step = await journal.claim(journal.identify(prefix + handler.function.__name__, given))
            if step is None and works_for_parent(
                ref._runtime.inboxes.get(ref.path), journal.turn_loop.inbox
            ):
                step = journal.matcher.claim_by_name(call.name)
        step = journal.step_for(call, step)
        await journal.divergence.check(step, identifying)
        return step, handler

    async def _next_hop(
        self, ref: Ref[object], step: Step, *, keeps_reply: bool, patience: float | None = None
    ) -> tuple[Route, Ref[object]]:
        """Return the actor's real route and the ref to give to it. Use both before the next await.

        With `keeps_reply`, a durable receiver keeps its reply until this turn has read it.
        """
        router = ref._router
        if router.routes and not router.is_known(ref.path):
            await self._wait_until_spawned(ref.path)
            if not router.is_known(ref.path):
                raise ref._runtime.absent(ref.path)
        if (route := ref._route) is not LOCAL_ROUTE:
            return route, self._with_step(ref, step, keeps_reply and route.is_placed(ref.path))
        shares_store = self._shares_store(await self._reach(ref, patience))
        return LOCAL_ROUTE, self._with_step(ref, step, keeps_reply) if shares_store else ref

    def _with_step(self, ref: Ref[object], step: Step, keeps_reply: bool) -> Ref[object]:
        options = ref._options
        if keeps_reply and options.message_id is None:
            options = attrs.evolve(options, message_id=self._message_id_for(step))
        return Ref(ref._runtime, ref.path, stored_with(options, step))

    async def _reach(self, ref: Ref[object], patience: float | None) -> Inbox:
        try:
            inbox = await ref._reach(patience)
        except ActorStopped:
            await self._wait_until_spawned(ref.path)
            inbox = await ref._reach(patience)
        if not self._shares_store(inbox):
            # The steps from which the message was computed must be stored before it is sent.
            await self._journal.flush()
            inbox = await ref._reach(patience)
        return inbox

    async def _wait_until_spawned(self, path: str) -> None:
        """A stored message runs once its actor is spawned, perhaps before the actors it calls."""
        turn_loop = self._journal.turn_loop
        is_stored_work = turn_loop.message is not None and turn_loop.message.began_elsewhere
        if is_stored_work and not is_about_to_stop(turn_loop.node):
            await router_of(turn_loop.runtime).wait_until_known(path, turn_loop.wait_node)

    def _shares_store(self, inbox: Inbox) -> bool:
        journal = self._journal
        return journal.running and inbox.durable and inbox.runtime is journal.turn_loop.runtime

    def _message_id_for(self, step: Step) -> str:
        return f"{DURABLE_ASK_PREFIX}{self._journal.owner.turn}/{step.id}"

    def _delete_reply_at_turn_end(self, ref: Ref[object], step: Step) -> None:
        if step.finished and step.sent:
            key = kinds.reply_key(self._message_id_for(step))
            self._journal.at_turn_end.append(kinds.delete_one(ref.path, kinds.REPLY, key))


def works_for_parent(inbox: Inbox | None, parent: Inbox) -> bool:
    """Whether a durable child does all its work for its parent's turns, as a team's member does."""
    if inbox is None or not inbox.durable or inbox.path.rpartition("/")[0] != parent.path:
        return False
    actor = inbox.turn_loops[0].actor if inbox.turn_loops else None
    return getattr(actor, "_actorkit_works_for_parent", False)
