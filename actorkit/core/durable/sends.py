"""What a durable turn sends. To a durable actor, the message and its record are one write."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any

import attrs

from ...base import ActorStopped
from ...codec import Arguments, named, result_type
from ..handlers import Handler, declaration_of
from ..inbox import Inbox
from ..message import Options
from ..ref import Ref
from ..signals import Key, Signal
from ..stream import Chunks
from ..transport import Transport
from . import kinds
from .interrupts import works_for
from .streams import Replayed, recording

if TYPE_CHECKING:
    from .journal import Journal
    from .step import Step


class Sends:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal

    async def tell(self, ref: Ref[Any], method: Any, arguments: Arguments) -> None:
        step, _ = await self._match("tell", ref, method, arguments)

        async def send() -> None:
            if (cluster := await self._cluster_of(ref)) is not None:
                return await cluster.tell(
                    ref.path, method, arguments, self._options(ref, step, False)
                )
            direct = await self._direct(ref, step, collects=False)
            await direct.tell(method, *arguments[0], **arguments[1])

        await self._journal.run(step, send, None)

    async def ask(self, ref: Ref[Any], method: Any, arguments: Arguments) -> Any:
        step, handler = await self._match("ask", ref, method, arguments)

        async def send() -> Any:
            collects = handler.kind != "query"
            if (cluster := await self._cluster_of(ref)) is not None:
                options = self._options(ref, step, collects and cluster.is_durable(ref.path))
                return await cluster.ask(ref.path, method, arguments, options)
            direct = await self._direct(ref, step, collects)
            return await direct.ask(method, *arguments[0], **arguments[1])

        try:
            return await self._journal.run(step, send, result_type(method), handler.raises)
        finally:
            self._forget_reply(ref, step)

    async def signal(self, ref: Ref[Any], key: Key, signal: Signal[Any], value: object) -> None:
        step = await self._journal.match_call(f"signal {ref.path}.{signal.name}", key[1], value)

        async def send() -> None:
            if (cluster := await self._cluster_of(ref)) is not None:
                return await cluster.signal(
                    ref.path, signal, value, key[1], self._options(ref, step, False)
                )
            inbox = await self._reach(ref, patience=0)
            await inbox.signal(key, signal, value, step if self._shares_store(inbox) else None)

        await self._journal.run(step, send, None)

    @asynccontextmanager
    async def stream(
        self, ref: Ref[Any], method: Any, arguments: Arguments
    ) -> AsyncIterator[Chunks[Any]]:
        step, handler = await self._match("stream", ref, method, arguments)
        if step.finished:
            yield Replayed(step, handler)
            return
        await self._journal.before_a_new_call()
        if (cluster := await self._cluster_of(ref)) is not None:
            options = self._options(ref, step, cluster.is_durable(ref.path))
            opening = cluster.stream(ref.path, method, arguments, options)
        else:
            direct = await self._direct(ref, step, collects=True)
            assert direct._inbox is not None
            opening = direct._stream(direct._inbox, method, *arguments)
        try:
            async with opening as live:
                async with recording(step, handler, live) as chunks:
                    yield chunks
        finally:
            self._forget_reply(ref, step)

    async def _match(
        self, verb: str, ref: Ref[Any], method: Any, arguments: Arguments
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
            if step is None and works_for(ref._runtime.inboxes.get(ref.path), journal.turns.inbox):
                step = journal.matcher.claim_by_name(call.name)
        await journal.divergence.check(step := step or journal.new_step(call), own)
        return step, handler

    async def _direct(self, ref: Ref[Any], step: Step, collects: bool) -> Ref[Any]:
        """A ref that leads straight to the inbox, past the record. Use it at once."""
        inbox = await self._reach(ref)
        options = self._options(ref, step, collects) if self._shares_store(inbox) else ref._options
        direct: Ref[Any] = Ref(ref._runtime, ref.path, options)
        direct._inbox = inbox
        return direct

    def _options(self, ref: Ref[Any], step: Step, collects: bool) -> Options:
        id = ref._options.message_id
        return attrs.evolve(
            ref._options, step=step, message_id=self._id_of(step) if collects and id is None else id
        )

    async def _cluster_of(self, ref: Ref[Any]) -> Transport | None:
        if (runtime := ref._runtime).cluster is not None and not runtime.is_known(ref.path):
            await self._journal.turns.wait_for_arrival(ref.path)
            if not runtime.is_known(ref.path):
                raise runtime.absent(ref.path)
        return runtime.far(ref.path)

    async def _reach(self, ref: Ref[Any], patience: float | None = None) -> Inbox:
        try:
            inbox = await ref._reach(patience)
        except ActorStopped:
            await self._journal.turns.wait_for_arrival(ref.path)
            inbox = await ref._reach(patience)
        if not self._shares_store(inbox):
            # What the effect was computed from must be on disk before it leaves.
            await self._journal.flush()
            inbox = await ref._reach(patience)
        return inbox

    def _shares_store(self, inbox: Inbox) -> bool:
        journal = self._journal
        return journal.running and inbox.durable and inbox.runtime is journal.turns.runtime

    def _id_of(self, step: Step) -> str:
        return f"{kinds.COLLECTED}{self._journal.ticket.turn}/{step.id}"

    def _forget_reply(self, ref: Ref[Any], step: Step) -> None:
        if step.finished and step.fields.get("sent"):
            key = kinds.reply_key(self._id_of(step))
            self._journal.on_commit.append(kinds.delete_one(ref.path, kinds.REPLY, key))
