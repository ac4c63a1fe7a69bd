"""An actor as a supervised child: each life makes an instance, and runs its lifespan and turns."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, ClassVar

import anyio

from supervisors.branch import Branch
from supervisors.life import Life
from supervisors.node import Node
from supervisors.policy import Policy, Restart

from ..base import ActorStopped
from ..waitgraph import WaitNode, Watched
from .checkpoints import Checkpoints
from .class_info import ActorClassInfo, class_info_of
from .current import current_runtime
from .inbox import Inbox
from .supervised import Supervised, stopping_wait_nodes, wait_nodes_in_the_way_of
from .turn_context import TurnContexts, program_values_in
from .turns import Turns

if TYPE_CHECKING:
    from .actor import Actor

Factory = Callable[[], "Actor[Any]"]


class Cell(Supervised):
    __slots__ = ("wait_node", "turns", "children", "_factory")

    # A lifespan may ask an actor whose turn spawns a sibling; a queue of starts would stall both.
    starts_in_line = False
    turns_class: ClassVar[type[Turns]] = Turns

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
        self.turns = self.turns_class(self, inbox)
        self.wait_node = self.turns.wait_node
        self.children: Branch | None = None
        """Supervises what this life has spawned."""
        self._factory = factory

    def branch(self) -> Branch:
        if self.life is None or self.life.ran_until < math.inf:
            raise ActorStopped(f"{self.path} is stopping, and can start no child", self.path)
        if self.children is None:
            assert self.parent is not None
            policy: Policy = self.parent.policy.for_branch()
            self.children = Branch(self.tree, self.path, policy, on_give_up=self.turns.end)
            self.children.launch()
        return self.children

    def prepare(self, life: Life) -> None:
        turns, class_info = self.turns, self._make_actor()
        if not self.established:
            turns.checkpoints = Checkpoints(self.path, turns.actor.scratchpad)
            self._open_inbox()
        if not class_info.has_lifespan:
            self._become_ready(life)

    def _make_actor(self) -> ActorClassInfo:
        turns = self.turns
        actor = self._factory()
        if (class_info := class_info_of(type(actor))) is None:
            raise TypeError(f"{self.path}: the factory must return an Actor, not {actor!r}")
        if getattr(actor, "_actorkit_cell", self) is not self:
            raise TypeError(f"{self.path}: the factory must make a new instance at each call")
        if self.established:
            actor.scratchpad = turns.checkpoints.latest()
        else:
            actor.scratchpad = class_info.first_scratchpad(self.path, actor)
        turns.inbox.actor_class, turns.inbox.handlers = type(actor), class_info.handlers
        actor._actorkit_cell = self
        turns.actor, turns.ending, turns.crash = actor, False, None
        return class_info

    async def run(self, life: Life) -> None:
        turns = self.turns
        current_runtime.set(turns.runtime)
        self.wait_node.bind()
        turns.contexts = TurnContexts(self.path)
        try:
            if life.ready:
                await self._serve(life)
            else:
                async with self._lifespan():
                    await self._lifespan_entered()
                    self._become_ready(life)
                    await self._serve(life)
        finally:
            if turns.crash is not None:
                life.fail(turns.crash)
            if self.children is not None:
                await self._outlast_children(life, self.children)
            self.wait_node.unbind()

    def standing_for(self) -> list[WaitNode]:
        """The actor's wait node, or the nodes that delay its restart if it is down."""
        node: Node = self
        while node.life is None and node.parent is not None:
            if wait_nodes := wait_nodes_in_the_way_of(node, node.parent):
                return wait_nodes
            node = node.parent
        return [self.wait_node]

    def stop_after_this_turn(self) -> None:
        self.leave()
        self.turns.ending = True
        if self.turns.message is None:
            self.turns.end()

    def on_leaving(self) -> None:
        if self._owns_inbox():
            self.turns.inbox.close()

    def on_gone(self) -> None:
        self.turns.let_go()
        if self._owns_inbox():
            self.turns.inbox.unregister()

    def _owns_inbox(self) -> bool:
        """A pool's workers share one, which is the pool's."""
        return self.turns.inbox.path == self.path

    def _open_inbox(self) -> None:
        inbox = self.turns.inbox
        inbox.takers.append(self.turns)
        if values := program_values_in(self.context):
            inbox.variables = [*(dict(inbox.variables) | values).items()]
        if self._owns_inbox():
            inbox.node = self
        inbox.register()

    def _become_ready(self, life: Life) -> None:
        life.on_stop = self.turns.end  # Until now, a stop cancels the lifespan.
        life.started()

    async def _lifespan_entered(self) -> None:
        self.turns.checkpoints.amend(self.turns.actor.scratchpad)

    def _lifespan(self) -> AbstractAsyncContextManager[None]:
        manager: AbstractAsyncContextManager[None] = self.turns.actor.lifespan()
        if not hasattr(manager, "__aenter__"):
            raise TypeError(f"{self.path}: decorate lifespan with @asynccontextmanager")
        return manager

    async def _serve(self, life: Life) -> None:
        try:
            if not life.stopping:
                await self.turns.contexts.drive(self.turns.serve())
        finally:
            if self.turns.actor._actorkit_class_info.has_lifespan or self.children is not None:
                life.wind_down()
            if self.children is not None:
                await self._stop_children(life, self.children)

    async def _stop_children(self, life: Life, children: Branch) -> None:
        """Each child has its own time to stop, which is not taken from this actor's."""
        life.allow(math.inf)
        children.begin_stop()
        if children.life is not None:
            wait = Watched(
                self.wait_node,
                {},
                "waits for its children to stop",
                lambda: stopping_wait_nodes(children),
                needs_all=True,
                breakable=False,
            )
            with anyio.CancelScope(shield=True), wait:
                await children.life.escort()
        life.allow(self.shutdown)

    async def _outlast_children(self, life: Life, children: Branch) -> None:
        """The next life will want the same paths, so this one cannot end before they are free."""
        if not children.leaving:
            await self._stop_children(life, children)
        if not children.gone:
            life.give_up_waiting()
            with anyio.CancelScope(shield=True):
                await children.wait_gone()
        self.children = None
