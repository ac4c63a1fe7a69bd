"""What the actors of one system share."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterable
from random import Random
from typing import TYPE_CHECKING, Any, TypeVar

import anyio

from supervisors.life import Watchable
from supervisors.node import Node
from supervisors.policy import Policy
from supervisors.tree import Happening, Tree

from ..base import ActorStopped, current_loop, linked_errors
from ..waitgraph import WaitNode
from .durability import Drainable, Durability
from .events import DeadLetter, Events, Sink, logger, summary
from .interceptor import Interceptor, noted
from .message import Message
from .timers import Timers

if TYPE_CHECKING:
    from .inbox import Inbox
    from .routes import Route
    from .signals import Pausing
    from .turns import Turns

T = TypeVar("T")

DEAD_LETTERS_KEPT = 1000
_TRACEBACKS_KEPT = 50
# What a lagging sink gets after an error or Ctrl-C.
_HASTY_GRACE = 0.5

_BURST = 200


class Runtime(Tree):
    def __init__(self, policy: Policy, sinks: Iterable[Sink]) -> None:
        self.loop = current_loop()
        simulator = self.loop.simulator
        super().__init__(policy, logger, Random() if simulator is None else simulator.new_random())
        self.id = f"{self.random.getrandbits(48):012x}"
        self.now = self.loop.now
        self.events = Events(sinks, self.now)
        self.report_deadlock = self.events.deadlock
        self.timers = Timers()
        self.inboxes: dict[str, Inbox] = {}
        self.durability: Durability | None = None
        self.interceptor: Interceptor | None = None
        self.routes: list[Route] = []
        """The first route that claims a path takes its messages. Other paths are local."""
        self.arrivals = Watchable()
        """Changes when a path becomes reachable."""
        self.expected: dict[Pausing, str] = {}
        """The paths that resumed turns are waiting for."""
        self.direct_refs = simulator is None
        """Whether a ref may remember its inbox, and so skip the routes and the simulator."""
        self.dead_letters: deque[DeadLetter] = deque(maxlen=DEAD_LETTERS_KEPT)
        self._with_tracebacks: deque[BaseException] = deque()
        self.leftover_threads: dict[WaitNode, None] = {}
        self.classifiers: tuple[Callable[[BaseException], object], ...] = ()
        self._services: dict[object, Any] = {}
        self.closed = self.drained = False
        self.ending = Watchable()
        """Changes when the last child has gone."""
        self.sent = 0
        self.burst = _BURST if simulator is None else 1
        """How many messages a task may send, or an actor handle, before it lets others run."""
        self.yield_at = self.burst
        """The value of `sent` at which a sender must yield. Any actor that runs moves it on."""
        self.before_commit: list[Callable[[Turns], None]] = []
        """Each may refuse a turn's commit, by ending or interrupting the turn."""
        self.after_turn: list[Callable[[str, Message, str], None]] = []
        """Each is given the path, the message and the outcome, while there are listeners."""
        if simulator is not None:
            simulator.system_opened(self)

    def new_name(self, stem: str) -> str:
        name = super().new_name(stem) if self.durability is None else self.durability.new_name(stem)
        return noted(f"the name of {stem}", name)

    def attach(self, interceptor: Interceptor) -> None:
        self.interceptor = self.events.interceptor = interceptor
        self.direct_refs = False

    def service(self, make: Callable[[Runtime], T]) -> T:
        """What a higher folder keeps for each system, made when it is first wanted."""
        if make not in self._services:
            self._services[make] = make(self)
        service: T = self._services[make]
        return service

    def durability_for(self, what: str) -> Durability:
        if self.durability is None:
            raise ValueError(f'{what} needs a store: write open_system(store="agents.db")')
        return self.durability

    async def end_burst(self) -> None:
        await self.loop.checkpoint()
        self.yield_at = self.sent + self.burst

    def start_services(self) -> None:
        self.start_soon(self.timers.run)
        for feed in self.events.feeds:
            self.start_soon(feed.run)
        if self.durability is not None:
            self.durability.start_services()
        if self.interceptor is not None:
            self.interceptor.start()

    def on_closed(self) -> None:
        self.closed = True
        self.ending.notify()
        self.timers.close()
        grace = min(self.root.policy.shutdown, math.inf if self.drained else _HASTY_GRACE)
        if self.interceptor is not None:
            self.interceptor.close(grace)
        if self.durability is not None:
            self.durability.close()
        self.events.close(grace)

    def report(self, what: Happening, node: Node, error: BaseException | None = None) -> None:
        if error is not None:
            self.loop.scrub(error)
            if what == "crash" and self.loop.simulator is not None:
                self.loop.simulator.child_crashed(node, error)
        super().report(what, node, error)
        # The branch that holds an actor's children has no parent, and is not news.
        if node.parent is not None:
            if self.interceptor is not None:
                self.interceptor.node_changed(what, node, error)
            self.events.emit(what, node.path, error=error)

    def find(self, path: str) -> Inbox:
        inbox = self.inboxes.get(path)
        if inbox is not None and not inbox.closed:
            return inbox
        raise self.absent(path)

    def arrived(self) -> None:
        self.arrivals.notify()
        for wait, path in self.expected.items():
            if self.is_known(path):
                wait.wake()

    def is_member(self, path: str) -> bool:
        return self.durability is not None and self.durability.is_member(path)

    def can_reach(self, path: str) -> bool:
        """Whether the actor is running in this process, or can be woken here."""
        if (inbox := self.inboxes.get(path)) is not None and not inbox.closed:
            return True
        return self.durability is not None and self.durability.can_wake(path)

    def is_known(self, path: str) -> bool:
        return self.can_reach(path) or self.route_to(path) is not None

    def route_to(self, path: str) -> Route | None:
        """The route that claims the path, or None if its messages go to a local mailbox."""
        for route in self.routes:
            if not self.closed and route.claims(path):
                return route
        return None

    def absent(self, path: str) -> ActorStopped:
        if self.closed:
            text = f"{path} ended with its system: use its ref inside the open_system block"
        else:
            text = f"{path} has stopped, or was never started: spawn an actor with that name"
        return ActorStopped(text, path)

    def add_dead_letter(
        self, path: str, message: Message, error: BaseException, *, logged: bool, id: str = ""
    ) -> None:
        """Make a dead letter. `logged` says that the error's traceback is logged elsewhere."""
        origin, name = message.origin, message.handler.name
        sender = None if origin is None else origin.sender
        letter = DeadLetter(
            path,
            name,
            message.args,
            dict(message.kwargs),
            error,
            message.options.message_id,
            sender,
            self.now(),
            id or f"{self.id}-{message.serial}",
        )
        self.dead_letters.append(letter)
        self._limit_tracebacks(error)
        within = message.lineage(path, self.id)
        if self.interceptor is not None:
            self.interceptor.dead_letter_added(letter, message, is_stored=bool(id))
        logger.warning(
            "dead letter for %s.%s%s: %s",
            path,
            name,
            f" from {sender}" if sender else "",
            summary(error),
            exc_info=None if logged or error.__traceback__ is None else error,
        )
        self.events.emit(
            "dead_letter",
            path,
            name=name,
            error=error,
            within=within,
            cause=None if origin is None else origin.turn,
        )

    def _limit_tracebacks(self, newest: BaseException) -> None:
        """A traceback keeps its actor alive, with the scratchpads of all its checkpoints."""
        kept = self._with_tracebacks
        if newest.__traceback__ is not None and not any(each is newest for each in kept):
            kept.append(newest)
        if len(kept) > _TRACEBACKS_KEPT:
            for each in linked_errors(kept.popleft()):
                each.with_traceback(None)  # A frozen error would refuse an assignment.

    def forget_letter(self, id: str) -> None:
        others = (letter for letter in self.dead_letters if letter.id != id)
        self.dead_letters = deque(others, maxlen=DEAD_LETTERS_KEPT)

    async def drain(self, seconds: float) -> None:
        """Wait for the messages accepted so far, and for those that their turns send."""
        last = self.sent
        with anyio.move_on_after(seconds):
            while busy := [each for each in self._drainables() if each.has_pending_work(last)]:
                for drainable in busy:
                    while drainable.has_pending_work(last):
                        await drainable.changed()
        self.drained = True
        if self.loop.simulator is not None:
            self.loop.simulator.system_drained(self, last)

    def _drainables(self) -> list[Drainable]:
        others = () if self.durability is None else self.durability.drainables()
        return [*self.inboxes.values(), *others]
