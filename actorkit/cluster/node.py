"""A system as one node of a cluster: the `Transport` that its durable actors use."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import anyio

from supervisors.lowlevel import SupervisorNode

from ..base import DataError, StoreError
from ..codec import Json
from ..core import (
    ActorCell,
    Inbox,
    SinkFeed,
    SupervisedTask,
    current_runtime,
    router_of,
    start_or_adopt,
)
from ..durable import Families, FamilySupervisor, Storage, Subject
from ..store import Record, kinds
from .calls import RemoteCalls
from .channel import EnvelopeChannel
from .cycles import Cycles
from .groups import Shards, Single, keep_running
from .local_delivery import LocalDelivery
from .nats_connection import NatsConnection
from .outbox import Outbox
from .placement import TICK, Placement
from .request_server import RequestServer
from .route import ClusterRoute
from .sharing import Sharing

_BRIEFLY = 0.01


class OwnNode:
    def __init__(self, storage: Storage, connection: NatsConnection, lease: float) -> None:
        self._storage, self._runtime = storage, (runtime := storage.runtime)
        self._channel = channel = EnvelopeChannel(storage, connection, self._take)
        self.placement = placement = Placement(
            storage, lease, lambda: channel.to_all({"verb": "look"})
        )
        self._outbox = outbox = Outbox(storage, placement, channel)
        self._calls, local = (
            RemoteCalls(runtime, placement, channel),
            LocalDelivery(storage, placement, outbox),
        )
        self._server = RequestServer(storage, local, channel)
        self._cycles = Cycles(runtime, self._calls, self._server, channel)
        self._route = ClusterRoute(storage, placement, local, outbox, self._calls, channel)
        self._sharing = Sharing(storage, placement, channel)
        self.update, self.claim, self.settle = (
            self._sharing.update,
            self._sharing.claim,
            placement.settle,
        )
        self._topics: dict[str, dict[Callable[[Json], Awaitable[None]], None]] = {}
        self._events: SinkFeed[Json] = SinkFeed(self._pass_to_topic)
        self._strangers: dict[str, float] = {}
        self._chores = anyio.CancelScope()
        self._has_started = False

    # Its life.

    async def open(self) -> None:
        self._channel.start()
        await self.placement.settle()
        if not self.placement.membership.life:
            raise StoreError("this node could not join its cluster: is the store writable?")
        self._storage.writer.on_fenced = self.placement.lose_the_lease
        self._storage.cluster = self
        router_of(self._runtime).add(self._route)
        self._runtime.service(Families).on_added = self.place_family

    def start(self) -> None:
        self._has_started = True
        self._runtime.start_soon(self._do_chores)

    async def leave(self, drain: float, shutdown: float) -> None:
        """Hand over what another node can take. The rest is this node's until it has drained."""
        placement = self.placement
        for path in placement.pools:
            if placement.others_offer(path):
                self._channel.connection.unsubscribe(self._channel.of_pool(path))
        placement.is_leaving, placement.must_be_gone_by = True, anyio.current_time() + drain
        with anyio.move_on_after(drain + shutdown):
            await placement.settle()
            with suppress(StoreError):
                await self._outbox.look()
            while placement.is_handing_over() or (self._outbox.is_busy() and placement.may_wait()):
                await anyio.sleep(_BRIEFLY)
                if not placement.membership.is_sure():
                    break  # The store is away, so nothing can be handed over.

    def close(self) -> None:
        self._chores.cancel()
        for served in list(self._server.served.values()):
            served.cancel(False)
        for call in self._calls.open.values():
            if call.wait is not None:
                call.wait.fail(self._runtime.absent(call.envelope["path"]))
        write = self._storage.writer.write(self.placement.departure())
        write.then(lambda _: self._channel.to_all({"verb": "look"}))

    async def _do_chores(self) -> None:
        async def watch_the_calls() -> None:
            while True:
                await self.placement.changed()
                self._calls.look_after()

        async def watch_the_outbox() -> None:
            while True:
                with suppress(StoreError):
                    await self._outbox.look()
                await anyio.sleep(TICK)

        current_runtime.set(self._runtime)
        with self._chores:
            async with anyio.create_task_group() as tasks:
                for chore in (
                    self.placement.run,
                    watch_the_calls,
                    watch_the_outbox,
                    self._events.run,
                ):
                    tasks.start_soon(chore)
                while True:
                    await anyio.sleep(TICK)
                    self._tick()

    def _tick(self) -> None:
        placement, now = self.placement, self._runtime.loop.time()
        for path in [it for it in placement.pools if not router_of(self._runtime).can_reach(it)]:
            placement.pools.discard(path)
            self._channel.connection.unsubscribe(self._channel.of_pool(path))
        # An asker that is not listed may have just joined, or be about to join again.
        askers = {
            it.asker for it in self._server.served.values()
        } - placement.membership.beats.keys()
        self._strangers = {name: self._strangers.get(name, now) for name in askers}
        self._server.report(lambda name: now - self._strangers.get(name, now) > 4 * TICK)
        self._calls.look_after()
        self._cycles.send_probes()

    def is_durable(self, path: str) -> bool:
        return self._route.is_placed(path)

    async def order(self, path: str, verb: str, argument: Json = None) -> Any:
        return await self._route.order(path, verb, argument)

    def offered(self) -> list[str]:
        return list(self.placement.kinds)

    async def forget_on_other_nodes(self, subject: Subject) -> None:
        await self.placement.settle()  # A node may have just joined.
        for node in sorted(self.placement.membership.beats.keys() - {self._channel.name}):
            await self._route.forget(node, subject)

    # Placing.

    def place_family(self, family: FamilySupervisor) -> None:
        self.placement.groups[family.path] = Shards(family, self.placement, self._storage.erasures)
        self.placement.sum_up()

    def place_pool(self, inbox: Inbox) -> None:
        self.placement.pools.add(inbox.path)
        self.placement.sum_up()
        self._channel.connection.subscribe(
            self._channel.of_pool(inbox.path), self._channel.arrived, "workers"
        )

    async def place_actor(
        self, parent: SupervisorNode, path: str, make: Callable[[], ActorCell]
    ) -> None:
        async def wait_for_its_turn(*, task_status: Any) -> None:
            await Single(path, "actor", self.placement).run(run, task_status)

        async def run(*, task_status: Any) -> None:
            await keep_running(parent, make, self.placement, task_status=task_status)
            if not parent.terminating:  # It was stopped, or given up on: that holds for every node.
                mark, until = (
                    self._storage.new_key(),
                    self._runtime.now() + kinds.RETIRED.seconds_kept(),
                )
                with suppress(StoreError):
                    await self.placement.membership.commit(
                        [Record(kinds.CLUSTER, kinds.RETIRED, path, mark, None, until)]
                    )

        name = f"{path.rpartition('/')[2]} (placement)"
        await start_or_adopt(
            parent, SupervisedTask(parent, wait_for_its_turn, name, "transient", None, None)
        )

    async def alone(
        self, path: str, work: Callable[..., Awaitable[None]], task_status: Any
    ) -> None:
        if self.placement.unit_of(path) is not None:  # Its parent runs on one node already.
            return await work(task_status=task_status)
        await Single(path, "task", self.placement).run(work, task_status)

    # Topics, and all else that arrives.

    def listen(self, topic: str, take: Callable[[Json], Awaitable[None]]) -> None:
        self._topics.setdefault(topic, {})[take] = None

    def broadcast(self, topic: str, data: Json) -> None:
        self._channel.to_all({"verb": "event", "topic": topic, "data": data})

    async def _pass_to_topic(self, envelope: Json) -> None:
        for take in list(self._topics.get(envelope["topic"], ())):
            try:
                await take(envelope["data"])
            except (ValueError, TypeError, LookupError) as error:
                self._channel.refuse(error)

    def _take(self, envelope: Json) -> None:
        verb, is_own = envelope["verb"], envelope["from"] == self._channel.name
        if verb == "answer":
            self._calls.answered(envelope)
        elif verb in ("ask", "tell", "stream", "order"):
            path = envelope["path"]
            unit = None if path in self.placement.pools else self.placement.unit_of(path)
            if not isinstance(envelope["call"], str):
                raise DataError("its call has no id")
            if unit is None and self.placement.kinds.get(path) != "pool":
                answer = {"verb": "answer", "call": envelope["call"], "n": envelope.get("n")}
                self._channel.to_node(envelope["from"], answer | {"moved": True})
                raise DataError(f"{path!r:.100} is not offered to the cluster")
            self._server.take(envelope, unit)
        elif verb == "forget":
            if self._has_started:  # Until then it can run no task, and is asked again.
                self._server.take(envelope, None)
        elif verb == "post":
            self._outbox.deliver_soon(
                self.placement.unit_of(envelope["path"]) or "", envelope["path"]
            )
        elif verb == "working":
            self._calls.heard_of(envelope)
        elif verb == "cancel":
            self._server.cancel(envelope)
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
