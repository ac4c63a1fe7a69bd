"""Makes a system one node of a cluster. `LocalNode` connects the other parts of this folder."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

import anyio
from anyio.abc import TaskStatus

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
from .deadlocks import DeadlockProber
from .envelopes import (
    CallAnswer,
    CallCancellation,
    CallsInProgress,
    CommandRequest,
    DeadlockProbe,
    Envelope,
    ForgetRequest,
    MessageRequest,
    OutboxNotice,
    PlacementNotice,
    Request,
    SlotNotice,
    TopicEvent,
    WatchRequest,
)
from .groups import FamilyShards, SingletonGroup, run_actor
from .local_delivery import LocalDelivery
from .nats_connection import NatsConnection
from .outbox import Outbox
from .placement import POLL_SECONDS, TICK, Placement
from .request_server import RequestServer
from .route import ClusterRoute
from .shared_guards import SharedGuards


class LocalNode:
    """Implements `Transport`, through which the other folders use the cluster."""

    def __init__(self, storage: Storage, connection: NatsConnection, lease: float) -> None:
        self._storage, self._runtime = storage, (runtime := storage.runtime)
        self._channel = channel = EnvelopeChannel(storage, connection, self._dispatch)
        self.placement = placement = Placement(
            storage, lease, partial(channel.to_all, PlacementNotice())
        )
        self._outbox = outbox = Outbox(storage, placement, channel)
        self._calls = RemoteCalls(runtime, placement, channel)
        local = LocalDelivery(runtime, placement, outbox)
        self._server = RequestServer(storage, local, channel)
        self._prober = DeadlockProber(runtime, self._calls, self._server, channel)
        self._route = ClusterRoute(storage, placement, local, outbox, self._calls, channel)
        self._guards = SharedGuards(storage, placement.membership, channel)
        # The methods of `Transport` that one part implements alone.
        self.update, self.claim = self._guards.update, self._guards.claim
        self.is_placed, self.send_command = self._route.is_placed, self._route.send_command
        self.tell_stored, self.ask_stored = self._route.tell_stored, self._route.ask_stored
        self.settle = placement.settle
        self._listeners: dict[str, dict[Callable[[Json], Awaitable[None]], None]] = {}
        self._topic_events = SinkFeed(self._pass_to_listeners)
        self._unlisted_since: dict[str, float] = {}
        self._background = anyio.CancelScope()
        self._has_started = False

    # Starting and stopping.

    async def open(self) -> None:
        self._channel.start()
        await self.placement.settle()
        if not self.placement.membership.epoch:
            raise StoreError("this node could not join its cluster: is the store writable?")
        self._storage.writer.on_fenced = self.placement.on_lease_lost
        self._storage.cluster = self
        router_of(self._runtime).add(self._route)
        self._runtime.service(Families).on_added = self._place_family

    def start(self) -> None:
        self._has_started = True
        self._runtime.start_soon(self._run_background_tasks)

    async def leave(self, drain: float, shutdown: float) -> None:
        """Hand over the units that other nodes can run. The rest stay until the system drains."""
        placement = self.placement
        for path in placement.pools:
            if placement.membership.others_offering(path):
                self._channel.leave_pool(path)
        placement.is_leaving, placement.handover_deadline = True, anyio.current_time() + drain
        with anyio.move_on_after(drain + shutdown):
            await placement.settle()
            with suppress(StoreError):
                await self._outbox.scan()
            while placement.is_handing_over() or (
                self._outbox.is_busy() and placement.can_delay_handover()
            ):
                await anyio.sleep(POLL_SECONDS)
                if not placement.membership.is_lease_safe():
                    break  # The store is unavailable, so nothing can be handed over.

    def close(self) -> None:
        self._background.cancel()
        self._server.close()
        for call in self._calls.open.values():
            if call.wait is not None:
                call.wait.fail(self._runtime.absent(call.request.path))
        write = self._storage.writer.write(self.placement.departure_changes())
        write.then(lambda _: self._channel.to_all(PlacementNotice()))

    async def _run_background_tasks(self) -> None:
        async def watch_calls() -> None:
            while True:
                await self.placement.changed()
                self._calls.resend_or_fail()

        async def watch_outbox() -> None:
            while True:
                with suppress(StoreError):
                    await self._outbox.scan()
                await anyio.sleep(TICK)

        current_runtime.set(self._runtime)
        with self._background:
            async with anyio.create_task_group() as tasks:
                for task in (self.placement.run, watch_calls, watch_outbox, self._topic_events.run):
                    tasks.start_soon(task)
                while True:
                    await anyio.sleep(TICK)
                    self._tick()

    def _tick(self) -> None:
        placement, now = self.placement, self._runtime.loop.time()
        for path in [it for it in placement.pools if not router_of(self._runtime).can_reach(it)]:
            placement.pools.discard(path)
            self._channel.leave_pool(path)
        # A caller without a heartbeat gets a few ticks: it may have just joined, or be rejoining.
        callers = {it.request.sender for it in self._server.served.values()}
        unlisted = callers - placement.membership.heartbeats.keys()
        since = self._unlisted_since = {it: self._unlisted_since.get(it, now) for it in unlisted}
        self._server.report_progress(lambda name: now - since.get(name, now) > 4 * TICK)
        self._calls.resend_or_fail()
        self._prober.send_probes()

    # Erasing and purging.

    def started_paths(self) -> list[str]:
        return list(self.placement.offered)

    async def forget_on_other_nodes(self, subject: Subject) -> None:
        await self.placement.settle()  # A node may have just joined.
        for node in sorted(self.placement.membership.heartbeats.keys() - {self._channel.name}):
            await self._route.forget(node, subject)

    # Placing families, pools, actors and tasks.

    def _place_family(self, family: FamilySupervisor) -> None:
        shards = FamilyShards(family, self.placement, self._storage.erasures)
        self.placement.add_group(family.path, shards)

    def place_pool(self, inbox: Inbox) -> None:
        self.placement.pools.add(inbox.path)
        self.placement.update_offered()
        self._channel.join_pool(inbox.path)

    async def place_actor(
        self, parent: SupervisorNode, path: str, make: Callable[[], ActorCell]
    ) -> None:
        async def run_when_held(*, task_status: TaskStatus[None]) -> None:
            await SingletonGroup(path, "actor", self.placement).run(run, task_status)

        async def run(*, task_status: TaskStatus[None]) -> None:
            await run_actor(parent, make(), self.placement, task_status)
            # If the actor was stopped or given up on, no other node may start it either.
            if not parent.terminating:
                expires = self._runtime.now() + kinds.RETIRED.seconds_kept()
                mark = self._storage.new_key()
                with suppress(StoreError):
                    await self.placement.membership.commit(
                        [Record(kinds.CLUSTER, kinds.RETIRED, path, mark, None, expires)]
                    )

        name = f"{path.rpartition('/')[2]} (placement)"
        await start_or_adopt(
            parent, SupervisedTask(parent, run_when_held, name, "transient", None, None)
        )

    async def run_singleton(
        self, path: str, work: Callable[..., Awaitable[None]], task_status: TaskStatus[None]
    ) -> None:
        if self.placement.unit_of(path) is not None:  # The task's parent runs on only one node.
            return await work(task_status=task_status)
        await SingletonGroup(path, "task", self.placement).run(work, task_status)

    # Topics.

    def listen(self, topic: str, take: Callable[[Json], Awaitable[None]]) -> None:
        self._listeners.setdefault(topic, {})[take] = None

    def broadcast(self, topic: str, data: Json) -> None:
        self._channel.to_all(TopicEvent(topic, data))

    async def _pass_to_listeners(self, event: TopicEvent) -> None:
        for listener in list(self._listeners.get(event.topic, ())):
            try:
                await listener(event.data)
            except (ValueError, TypeError, LookupError) as error:
                self._channel.refuse(error)

    # Envelopes that arrive.

    def _dispatch(self, envelope: Envelope) -> None:
        """The channel makes a dead letter of any error that this raises."""
        is_remote = envelope.sender != self._channel.name  # A broadcast reaches its sender too.
        match envelope:
            case CallAnswer():
                self._calls.on_answer(envelope)
            case MessageRequest() | CommandRequest() | ForgetRequest() | WatchRequest():
                self._on_request(envelope)
            case OutboxNotice(path=path):
                self._outbox.deliver_soon(self.placement.unit_of(path) or "", path)
            case CallsInProgress():
                self._calls.on_progress(envelope)
            case CallCancellation():
                self._server.on_cancellation(envelope)
            case DeadlockProbe():
                self._prober.on_probe(envelope)
            case PlacementNotice() if is_remote:
                self.placement.refresh_soon()
            case SlotNotice() if is_remote:
                self._guards.on_notice(envelope)
            case TopicEvent() if is_remote and envelope.topic in self._listeners:
                self._topic_events.take(envelope)

    def _on_request(self, request: Request) -> None:
        if not isinstance(request.call, str):
            raise DataError("its call has no id")
        if isinstance(request, ForgetRequest):
            if self._has_started:  # Until then this node can run no task. The caller asks again.
                self._server.on_request(request, None)
            return
        path = request.path
        unit = None if path in self.placement.pools else self.placement.unit_of(path)
        if unit is None and self.placement.offered.get(path) != "pool":
            moved = CallAnswer(request.call, request.chunk_number, moved=True)
            self._channel.to_node(request.sender, moved)
            raise DataError(f"{path!r:.100} is not offered to the cluster")
        self._server.on_request(request, unit)
