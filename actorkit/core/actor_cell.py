"""An actor as a child of a supervisor. Each incarnation has a new instance of the user's class."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, ClassVar

import anyio

from supervisors.lowlevel import Incarnation, Node, Restart, SupervisorNode

from ..base import ActorStopped, DataError, run_in_slices, stored_as
from ..values import NotSmall, in_slices, isolate, isolate_if_small, snapshot, snapshot_if_small
from ..waitgraph import ExternalWait
from .checkpoints import Checkpoints, UnknownCheckpoint
from .class_info import ActorClassInfo, ActorInstance, class_info_of
from .committer import Committer
from .handlers import handler
from .inbox import Inbox
from .named_timers import cancel_timer
from .runtime import current_runtime
from .supervised_node import SupervisedNode, stopping_wait_nodes
from .turn_context import TurnContexts, freeze_lifespan_values, program_values_in
from .turn_loop import TurnLoop

if TYPE_CHECKING:
    from .ref import Ref

Factory = Callable[[], ActorInstance]


class ActorCell(SupervisedNode):
    """Creates the instance, and runs its lifespan around the `TurnLoop`."""

    __slots__ = ("wait_node", "turn_loop", "children", "ref", "_factory", "_must_copy")

    # Actors start concurrently. A lifespan may ask an actor whose turn spawns a sibling, and a
    # queue of starts would block both.
    starts_in_order = False
    committer_class: ClassVar[type[Committer]] = Committer

    def __init__(
        self,
        inbox: Inbox,
        path: str,
        factory: Factory,
        restart: Restart,
        shutdown: float,
        startup: float,
    ) -> None:
        Node.__init__(self, inbox.runtime, path, restart, shutdown, startup)
        self.turn_loop = TurnLoop(self, inbox, self.committer_class)
        self.wait_node = self.turn_loop.wait_node
        self.children: SupervisorNode | None = None
        """The supervisor of what this incarnation has spawned, if it has spawned anything."""
        self.ref: Ref[Any] | None = None
        """The result of `Actor.ref`, which is kept because a ref is faster after its first use."""
        self._factory = factory
        self._must_copy = False
        """The instance has no copy of its large scratchpad yet. Its task will make that copy."""

    def supervisor_of_children(self) -> SupervisorNode:
        if self.incarnation is None or self.incarnation.work_ended_at < math.inf:
            raise ActorStopped(f"{self.path} is stopping, and can start no child", self.path)
        if self.incarnation.is_deferred:
            self.incarnation.begin()  # It is the actor's task that stops the children.
        if self.children is None:
            assert self.parent is not None
            policy, end = self.parent.policy.for_subtree(), self.turn_loop.end
            self.children = SupervisorNode(self.tree, self.path, policy, on_give_up=end)
            self.children.launch()
        return self.children

    def prepare(self, incarnation: Incarnation) -> None:
        class_info, is_first_start = self._make_actor(), not self.has_started
        if is_first_start:
            first = self.turn_loop.actor.scratchpad
            first = first if self._must_copy else snapshot(first)
            self.turn_loop.checkpoints = Checkpoints(self.path, first)
            self._open_inbox()
        if not (class_info.has_lifespan or self._must_copy):
            self._become_ready(incarnation)
            if is_first_start and self.turn_loop.inbox.is_empty():
                incarnation.is_deferred = True
                self.turn_loop.inbox.idle_waiters.append(_FirstWakeUp(incarnation))

    def _make_actor(self) -> ActorClassInfo:
        turn_loop, actor = self.turn_loop, self._factory()
        if (class_info := class_info_of(type(actor))) is None:
            raise TypeError(f"{self.path}: the factory must return an Actor, not {actor!r}")
        if getattr(actor, "_actorkit_cell", self) is not self:
            raise TypeError(f"{self.path}: the factory must make a new instance at each call")
        if self.has_started:
            original, copy = turn_loop.checkpoints.committed, snapshot_if_small
        else:
            original, copy = class_info.first_scratchpad(self.path, actor), isolate_if_small
        try:
            actor.scratchpad, self._must_copy = copy(original), False
        except NotSmall:
            actor.scratchpad, self._must_copy = original, True
        turn_loop.inbox.actor_class, turn_loop.inbox.handlers = type(actor), class_info.handlers
        actor._actorkit_cell = self  # type: ignore[attr-defined]
        turn_loop.actor, turn_loop.ending, turn_loop.crash = actor, False, None
        return class_info

    async def run(self, incarnation: Incarnation) -> None:
        turn_loop = self.turn_loop
        current_runtime.set(turn_loop.runtime)
        self.wait_node.bind()
        turn_loop.contexts = TurnContexts(self.path, self.tree.root.context)
        try:
            if incarnation.ready:
                await self._serve(incarnation)
            else:
                if self._must_copy:
                    await run_in_slices(in_slices(self._copy_scratchpad), self._pause_start)
                async with self._lifespan():
                    await self._lifespan_entered()
                    self._become_ready(incarnation)
                    await self._serve(incarnation)
        finally:
            if turn_loop.crash is not None:
                incarnation.fail(turn_loop.crash)
            if self.children is not None:
                await self._wait_for_children_to_end(incarnation, self.children)
            if turn_loop.inbox in turn_loop.runtime.emptying:
                incarnation.set_time_limit(math.inf)
                with anyio.CancelScope(shield=True):
                    await turn_loop.inbox.wait_until_emptied()
            self.wait_node.unbind()

    async def _pause_start(self) -> None:
        """Restart the `startup` limit, or a large actor could never start in a busy system."""
        self.restart_startup_limit()
        await self.turn_loop.runtime.loop.checkpoint()

    def _copy_scratchpad(self) -> None:
        actor, checkpoints = self.turn_loop.actor, self.turn_loop.checkpoints
        if self.has_started:
            actor.scratchpad = checkpoints.latest()
        else:
            actor.scratchpad = isolate(actor.scratchpad)
            checkpoints.amend(actor.scratchpad)

    def stop_after_this_turn(self) -> None:
        self.mark_terminating()
        self.turn_loop.ending = True
        if self.turn_loop.message is None:
            self.turn_loop.end()

    def on_terminating(self) -> None:
        if self._owns_inbox():
            self.turn_loop.inbox.close()

    def on_terminated(self) -> None:
        self.turn_loop.free_state()
        if self._owns_inbox():
            self.turn_loop.inbox.unregister()

    def _owns_inbox(self) -> bool:
        """False for a worker of a pool. The workers share an inbox that belongs to the pool."""
        return self.turn_loop.inbox.path == self.path

    def _open_inbox(self) -> None:
        inbox = self.turn_loop.inbox
        inbox.turn_loops.append(self.turn_loop)
        if values := program_values_in(self.context):
            inbox.variables = tuple({**dict(inbox.variables), **values}.items())
            freeze_lifespan_values(self.context)
        if self._owns_inbox():
            inbox.node = self
        inbox.register()

    def _become_ready(self, incarnation: Incarnation) -> None:
        incarnation.on_stop = self.turn_loop.end  # Until now, a stop cancels the lifespan.
        incarnation.started()

    async def _lifespan_entered(self) -> None:
        if self.turn_loop.actor._actorkit_class_info.has_lifespan:
            self.turn_loop.checkpoints.amend(self.turn_loop.actor.scratchpad)

    def _lifespan(self) -> AbstractAsyncContextManager[None]:
        manager = self.turn_loop.actor.lifespan()
        if not hasattr(manager, "__aenter__"):
            raise TypeError(f"{self.path}: decorate lifespan with @asynccontextmanager")
        return manager

    async def _serve(self, incarnation: Incarnation) -> None:
        turn_loop = self.turn_loop
        has_lifespan = turn_loop.actor._actorkit_class_info.has_lifespan
        try:
            if not incarnation.stopping:
                turn_loop.contexts.begin_turns(has_lifespan)
                await turn_loop.contexts.drive(turn_loop.serve(), turn_loop.deadline)
        finally:
            if has_lifespan or self.children is not None:
                incarnation.begin_clean_up()
            if self.children is not None:
                await self._stop_children(incarnation, self.children)

    async def _stop_children(self, incarnation: Incarnation, children: SupervisorNode) -> None:
        """Each child has its own time to stop, which does not count against this actor's."""
        incarnation.set_time_limit(math.inf)
        children.begin_stop()
        if children.incarnation is not None:
            wait = ExternalWait(
                self.wait_node,
                {},
                "waits for its children to stop",
                lambda: stopping_wait_nodes(children),
                needs_all=True,
                breakable=False,
            )
            with anyio.CancelScope(shield=True), wait:
                await children.incarnation.wait_ended_or_stuck()
        incarnation.set_time_limit(self.shutdown)

    async def _wait_for_children_to_end(
        self, incarnation: Incarnation, children: SupervisorNode
    ) -> None:
        """The next incarnation will spawn children with the same paths, so those must be free."""
        if not children.terminating:
            await self._stop_children(incarnation, children)
        if not children.terminated:
            incarnation.mark_stuck()
            with anyio.CancelScope(shield=True):
                await children.wait_terminated()
        self.children = None


class _FirstWakeUp:
    """Stands in for the idle turn loop of an actor that gets its task with its first message."""

    __slots__ = ("_incarnation",)

    def __init__(self, incarnation: Incarnation) -> None:
        self._incarnation = incarnation

    def done(self) -> bool:
        return not self._incarnation.is_deferred

    def set_result(self, result: None, /) -> None:
        self._incarnation.begin()


def cell_of(actor: ActorInstance) -> ActorCell:
    """Raises a RuntimeError if the instance has not been spawned."""
    cell: ActorCell | None = getattr(actor, "_actorkit_cell", None)
    if cell is None:
        raise RuntimeError(
            f"this {type(actor).__name__} has not been spawned yet: move the code from __init__"
            " to lifespan"
        )
    return cell


@handler(raises=(UnknownCheckpoint, DataError))
@stored_as("$rollback")  # The prefix keeps it apart from a user's handler of this name.
async def rollback(actor: Any, checkpoint_id: int) -> None:
    """The handler behind `ref.rollback`, which every actor has."""
    actor.scratchpad = await cell_of(actor).turn_loop.committer.scratchpad_at(checkpoint_id)


class BuiltInHandlers:
    rollback = rollback
    cancel_timer = cancel_timer
