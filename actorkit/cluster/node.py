"""A system as one node of a cluster: the `Transport` that its core sees."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any

import anyio

from supervisors.branch import Branch
from supervisors.life import current_life

from ..base import DataError, StoreError
from ..codec import Arguments, Json
from ..core.cell import Cell
from ..core.current import current_runtime
from ..core.durable.family import Members
from ..core.durable.storage import Storage
from ..core.durable.subject import Subject
from ..core.events import Feed
from ..core.inbox import Inbox
from ..core.message import Options
from ..core.parent import start_or_adopt
from ..core.signals import Signal
from ..core.store import DAY, Record
from ..core.stream import Chunks
from ..core.supervised import Task
from .calls import Calls
from .cycles import Cycles
from .groups import Shards, Single, keep_running
from .home import Home
from .layout import OWNER, RETIRED, head_of, shard_of
from .mail import Mail
from .placement import TICK, Placement
from .post import Post
from .sending import Sending
from .serving import Desk
from .settings import Cluster
from .sharing import Sharing
from .wire import Wire, open_wire

_BRIEFLY = 0.01


@asynccontextmanager
async def join(storage: Storage, cluster: Cluster) -> AsyncIterator[OwnNode]:
    async with open_wire(cluster) as wire:
        yield OwnNode(storage, wire, cluster._lease)


class OwnNode:
    def __init__(self, storage: Storage, wire: Wire, lease: float) -> None:
        self._storage, self._runtime = storage, (runtime := storage.runtime)
        self._mail = mail = Mail(storage, wire, self._take)
        self.placement = placement = Placement(
            storage, lease, lambda: mail.to_all({"verb": "look"})
        )
        self._post = post = Post(storage, placement, mail)
        self._calls, home = Calls(runtime, placement, mail), Home(storage, placement, post)
        self._desk = Desk(storage, home, mail)
        self._cycles = Cycles(runtime, self._calls, self._desk, mail)
        self._sending = Sending(storage, home, post, self._calls, mail)
        self._sharing = Sharing(storage, placement, mail)
        self.update, self.claim, self.settle = (
            self._sharing.update,
            self._sharing.claim,
            placement.settle,
        )
        self._topics: dict[str, dict[Callable[[Json], Awaitable[None]], None]] = {}
        self._events: Feed[Json] = Feed(self._pass_to_topic)
        self._strangers: dict[str, float] = {}
        self._chores = anyio.CancelScope()
        self._has_started = False

    # Its life.

    async def open(self) -> None:
        self._mail.start()
        await self.placement.settle()
        if not self.placement.membership.life:
            raise StoreError("this node could not join its cluster: is the store writable?")
        self._storage.writer.on_fenced = self.placement.lose_the_lease
        self._runtime.cluster = self

    def start(self) -> None:
        self._has_started = True
        self._runtime.start_soon(self._do_chores)

    async def leave(self, drain: float, shutdown: float) -> None:
        """Hand over what another node can take. The rest is this node's until it has drained."""
        placement = self.placement
        for path in placement.pools:
            if self._others_offer(path):
                self._mail.wire.unsubscribe(self._mail.of_pool(path))
        placement.is_leaving, placement.must_be_gone_by = True, anyio.current_time() + drain
        with anyio.move_on_after(drain + shutdown):
            await placement.settle()
            with suppress(StoreError):
                await self._post.look()
            while placement.is_handing_over() or (self._post.is_busy() and placement.may_wait()):
                await anyio.sleep(_BRIEFLY)
                if not placement.membership.is_sure():
                    break  # The store is away, so nothing can be handed over.

    def close(self) -> None:
        self._chores.cancel()
        for served in list(self._desk.served.values()):
            served.cancel(False)
        for call in self._calls.open.values():
            if call.wait is not None:
                call.wait.fail(self._runtime.absent(call.envelope["path"]))
        write = self._storage.writer.write(self.placement.departure())
        write.then(lambda _: self._mail.to_all({"verb": "look"}))

    async def _do_chores(self) -> None:
        async def watch_the_calls() -> None:
            while True:
                await self.placement.changed()
                self._calls.look_after()

        async def watch_the_post() -> None:
            while True:
                with suppress(StoreError):
                    await self._post.look()
                await anyio.sleep(TICK)

        current_runtime.set(self._runtime)
        with self._chores:
            async with anyio.create_task_group() as tasks:
                for chore in (
                    self.placement.run,
                    watch_the_calls,
                    watch_the_post,
                    self._events.run,
                ):
                    tasks.start_soon(chore)
                while True:
                    await anyio.sleep(TICK)
                    self._tick()

    def _tick(self) -> None:
        placement, now = self.placement, self._runtime.loop.time()
        for path in [it for it in placement.pools if not self._runtime.can_reach(it)]:
            placement.pools.discard(path)
            self._mail.wire.unsubscribe(self._mail.of_pool(path))
        # An asker that is not listed may have just joined, or be about to join again.
        askers = {it.asker for it in self._desk.served.values()} - placement.membership.beats.keys()
        self._strangers = {name: self._strangers.get(name, now) for name in askers}
        self._desk.report(lambda name: now - self._strangers.get(name, now) > 4 * TICK)
        self._calls.look_after()
        self._cycles.send_probes()

    def _others_offer(self, path: str) -> bool:
        beats = self.placement.membership.beats.items()
        return any(
            path in it["offers"] and not it["leaving"]
            for name, it in beats
            if name != self._mail.name
        )

    # Routes.

    def unit_of(self, path: str) -> str | None:
        """The path may be a member's, a single actor's, or that of a child of one."""
        kinds, names = self.placement.kinds, path.split("/")
        if len(names) > 1 and kinds.get(names[0]) == "family":
            return shard_of(names[0], names[1])
        above = ("/".join(names[:end]) for end in range(1, len(names) + 1))
        return next((each for each in above if kinds.get(each) == "actor"), None)

    def routes(self, path: str) -> bool:
        if self.placement.kinds.get(path) == "pool":
            return path in self.placement.pools or self._others_offer(path)
        if (unit := self.unit_of(path)) is None:
            return False
        # An actor and its children are always together, and need not stand on ceremony.
        life = current_life.get()
        own = "" if life is None or life.node.tree is not self._runtime else life.node.path
        return not f"{own}/".startswith(f"{head_of(path, unit)}/")

    def is_durable(self, path: str) -> bool:
        return self.unit_of(path) is not None

    async def tell(self, path: str, method: Any, given: Arguments, options: Options) -> None:
        await self._sending.tell(self.unit_of(path), path, method, given, options)

    async def ask(self, path: str, method: Any, given: Arguments, options: Options) -> Any:
        return await self._sending.ask(self.unit_of(path), path, method, given, options)

    def stream(
        self, path: str, method: Any, given: Arguments, options: Options
    ) -> AbstractAsyncContextManager[Chunks[Any]]:
        return self._sending.stream(self.unit_of(path), path, method, given, options)

    async def signal(
        self, path: str, signal: Signal[Any], value: object, id: object, options: Options
    ) -> None:
        await self._sending.signal(self._unit_for(path), path, signal, value, id, options)

    async def order(self, path: str, verb: str, argument: Json = None) -> Any:
        result = await self._sending.order(self._unit_for(path), path, verb, argument)
        with anyio.move_on_after(self.placement.membership.lease):
            while verb == "stop" and self.placement.kinds.get(path) == "actor":
                await self.placement.changed()
        return result

    def offered(self) -> list[str]:
        return list(self.placement.kinds)

    async def forget_on_other_nodes(self, subject: Subject) -> None:
        await self.placement.settle()  # A node may have just joined.
        for node in sorted(self.placement.membership.beats.keys() - {self._mail.name}):
            await self._sending.forget(node, subject)

    def _unit_for(self, path: str) -> str:
        if (unit := self.unit_of(path)) is None:
            raise TypeError(f"{path} is a pool across nodes, which takes only messages")
        return unit

    # Placing.

    def place_family(self, family: Members) -> None:
        self.placement.groups[family.path] = Shards(family, self.placement, self._storage.eraser)
        self.placement.sum_up()

    def place_pool(self, inbox: Inbox) -> None:
        self.placement.pools.add(inbox.path)
        self.placement.sum_up()
        self._mail.wire.subscribe(self._mail.of_pool(inbox.path), self._mail.arrived, "workers")

    async def place_actor(self, parent: Branch, path: str, make: Callable[[], Cell]) -> None:
        async def wait_for_its_turn(*, task_status: Any) -> None:
            await Single(path, "actor", self.placement).run(run, task_status)

        async def run(*, task_status: Any) -> None:
            await keep_running(parent, make, self.placement, task_status=task_status)
            if not parent.leaving:  # It was stopped, or given up on: that holds for every node.
                mark, until = self._storage.new_key(), self._runtime.now() + DAY
                with suppress(StoreError):
                    await self.placement.membership.commit(
                        [Record(OWNER, RETIRED, path, mark, None, until)]
                    )

        name = f"{path.rpartition('/')[2]} (placement)"
        await start_or_adopt(parent, Task(parent, wait_for_its_turn, name, "transient", None, None))

    async def alone(
        self, path: str, work: Callable[..., Awaitable[None]], task_status: Any
    ) -> None:
        if self.unit_of(path) is not None:  # Its parent runs on one node already.
            return await work(task_status=task_status)
        await Single(path, "task", self.placement).run(work, task_status)

    # Topics, and all else that arrives.

    def listen(self, topic: str, take: Callable[[Json], Awaitable[None]]) -> None:
        self._topics.setdefault(topic, {})[take] = None

    def broadcast(self, topic: str, data: Json) -> None:
        self._mail.to_all({"verb": "event", "topic": topic, "data": data})

    async def _pass_to_topic(self, envelope: Json) -> None:
        for take in list(self._topics.get(envelope["topic"], ())):
            try:
                await take(envelope["data"])
            except (ValueError, TypeError, LookupError) as error:
                self._mail.refuse(error)

    def _take(self, envelope: Json) -> None:
        verb, is_own = envelope["verb"], envelope["from"] == self._mail.name
        if verb == "answer":
            self._calls.answered(envelope)
        elif verb in ("ask", "tell", "stream", "order"):
            path = envelope["path"]
            unit = None if path in self.placement.pools else self.unit_of(path)
            if not isinstance(envelope["call"], str):
                raise DataError("its call has no id")
            if unit is None and self.placement.kinds.get(path) != "pool":
                answer = {"verb": "answer", "call": envelope["call"], "n": envelope.get("n")}
                self._mail.to_node(envelope["from"], answer | {"moved": True})
                raise DataError(f"{path!r:.100} is not offered to the cluster")
            self._desk.take(envelope, unit)
        elif verb == "forget":
            if self._has_started:  # Until then it can run no task, and is asked again.
                self._desk.take(envelope, None)
        elif verb == "post":
            self._post.deliver_soon(self.unit_of(envelope["path"]) or "", envelope["path"])
        elif verb == "working":
            self._calls.heard_of(envelope)
        elif verb == "cancel":
            self._desk.cancel(envelope)
        elif verb == "probe":
            self._cycles.take(envelope)
        elif verb not in ("look", "slot", "event"):
            raise DataError(f"there is no verb {verb!r:.100}")
        elif not is_own:
            self._take_news(verb, envelope)

    def _take_news(self, verb: str, envelope: Json) -> None:
        if verb == "look":
            self.placement.look_again()
        elif verb == "slot":
            self._sharing.heard(envelope)
        elif verb == "event" and envelope["topic"] in self._topics:
            self._events.take(envelope)
