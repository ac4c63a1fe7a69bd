"""What a durable turn sends. To a durable actor, the message and its record are one write."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TypeVar

import anyio
import attrs

from ..base import ActorStopped
from ..codec import Arguments, named, result_type
from ..core import (
    LOCAL_ROUTE,
    Chunks,
    Handler,
    Inbox,
    Method,
    PausingWait,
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
from .message_ids import COLLECTED_PREFIX
from .send_options import stored_with
from .step import Step
from .streams import RecordedChunks, journaling

T = TypeVar("T")


class JournalRoute(Route):
    """The route of a durable turn. It answers from the journal, or sends and records."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal

    async def tell(self, ref: Ref[object], method: Method, arguments: Arguments) -> None:
        step, _ = await self._match("tell", ref, method, arguments)

        async def send() -> None:
            route, onward = await self._next_hop(ref, step, collects=False)
            await route.tell(onward, method, arguments)

        await self._journal.run(step, send, None)

    async def ask(self, ref: Ref[object], method: Method, arguments: Arguments) -> object:
        step, handler = await self._match("ask", ref, method, arguments)

        async def send() -> object:
            route, onward = await self._next_hop(ref, step, collects=handler.kind != "query")
            return await route.ask(onward, method, arguments)

        try:
            return await self._journal.run(step, send, result_type(method), handler.raises)
        finally:
            self._forget_reply(ref, step)

    async def signal(self, ref: Ref[object], key: SignalKey, signal: Signal[T], value: T) -> None:
        step = await self._journal.match_call(f"signal {ref.path}.{signal.name}", key[1], value)

        async def send() -> None:
            route, onward = await self._next_hop(ref, step, collects=False, patience=0)
            await route.signal(onward, key, signal, value)

        await self._journal.run(step, send, None)

    @asynccontextmanager
    async def stream(
        self, ref: Ref[object], method: Method, arguments: Arguments
    ) -> AsyncIterator[Chunks[object]]:
        step, handler = await self._match("stream", ref, method, arguments)
        if step.finished:
            yield RecordedChunks(step, handler)
            return
        await self._journal.before_a_new_call()
        route, onward = await self._next_hop(ref, step, collects=True)
        opening = route.stream(onward, method, arguments)
        try:
            async with opening as live:
                async with journaling(step, handler, live) as chunks:
                    yield chunks
        finally:
            self._forget_reply(ref, step)

    async def _match(
        self, verb: str, ref: Ref[object], method: Method, arguments: Arguments
    ) -> tuple[Step, Handler]:
        if (handler := declaration_of(method)) is None:
            raise (await ref._reach()).misuse(method)
        handler.check_call(ref.path, *arguments)
        given = named(handler.function, ((None, *arguments[0]), arguments[1]))
        given = dict(list(given.items())[1:])
        # A deploy may change a setting, such as a budget, and it is still the same message.
        own = {
            key: it for key, it in given.items() if not hasattr(type(it), "_actorkit_is_a_setting")
        }
        journal, prefix = self._journal, f"{verb} {ref.path}."
        call = journal.identify(prefix + handler.name, own)
        step = await journal.claim(call)
        for alias in handler.aliases:
            step = step or await journal.claim(journal.identify(prefix + alias, own))
        if step is None and journal.has_format_1_steps:
            step = await journal.claim(journal.identify(prefix + handler.function.__name__, given))
            if step is None and works_for(
                ref._runtime.inboxes.get(ref.path), journal.turn_loop.inbox
            ):
                step = journal.matcher.claim_by_name(call.name)
        await journal.divergence.check(step := step or journal.new_step(call), own)
        return step, handler

    async def _next_hop(
        self, ref: Ref[object], step: Step, *, collects: bool, patience: float | None = None
    ) -> tuple[Route, Ref[object]]:
        """Return the route to the actor, and the ref to give to that route. Use both at once.

        With `collects`, a durable receiver keeps its reply until this turn has read it.
        """
        router = ref._router
        if router.routes and not router.is_known(ref.path):
            await self._wait_for_arrival(ref.path)
            if not router.is_known(ref.path):
                raise ref._runtime.absent(ref.path)
        if (route := ref._route) is not LOCAL_ROUTE:
            return route, self._with_step(ref, step, collects and route.is_placed(ref.path))
        inbox = await self._reach(ref, patience)
        return LOCAL_ROUTE, self._with_step(ref, step, collects) if self._shares_store(
            inbox
        ) else ref

    def _with_step(self, ref: Ref[object], step: Step, collects: bool) -> Ref[object]:
        options = ref._options
        if collects and options.message_id is None:
            options = attrs.evolve(options, message_id=self._id_of(step))
        return Ref(ref._runtime, ref.path, stored_with(options, step))

    async def _reach(self, ref: Ref[object], patience: float | None) -> Inbox:
        try:
            inbox = await ref._reach(patience)
        except ActorStopped:
            await self._wait_for_arrival(ref.path)
            inbox = await ref._reach(patience)
        if not self._shares_store(inbox):
            # What the effect was computed from must be on disk before it leaves.
            await self._journal.flush()
            inbox = await ref._reach(patience)
        return inbox

    async def _wait_for_arrival(self, path: str) -> None:
        """Stored work begins as soon as its actor is spawned, which may be before its peers are."""
        turn_loop = self._journal.turn_loop
        runtime, message, router = (
            turn_loop.runtime,
            turn_loop.message,
            router_of(turn_loop.runtime),
        )
        is_stored_work = message is not None and not message.first_serial
        if not is_stored_work or is_about_to_stop(turn_loop.node) or router.can_reach(path):
            return
        wait = PausingWait(f"waits for {path} to be spawned", turn_loop.wait_node)
        runtime.expected[wait] = lambda: router.is_known(path)
        try:
            with anyio.move_on_after(runtime.root.policy.startup):
                await wait.paused()
        finally:
            del runtime.expected[wait]

    def _shares_store(self, inbox: Inbox) -> bool:
        journal = self._journal
        return journal.running and inbox.durable and inbox.runtime is journal.turn_loop.runtime

    def _id_of(self, step: Step) -> str:
        return f"{COLLECTED_PREFIX}{self._journal.owner.turn}/{step.id}"

    def _forget_reply(self, ref: Ref[object], step: Step) -> None:
        if step.finished and step.sent:
            key = kinds.reply_key(self._id_of(step))
            self._journal.on_commit.append(kinds.delete_one(ref.path, kinds.REPLY, key))


def works_for(inbox: Inbox | None, parent: Inbox) -> bool:
    """Whether a durable child does all its work for its parent's turns, as a team's member does."""
    if inbox is None or not inbox.durable or inbox.path.rpartition("/")[0] != parent.path:
        return False
    actor = inbox.turn_loops[0].actor if inbox.turn_loops else None
    return getattr(actor, "_actorkit_works_for_parent", False)
