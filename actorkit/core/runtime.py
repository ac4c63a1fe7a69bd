"""What the actors of one system share: its clock, timers, inboxes, events and plug-ins."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from functools import partial
from random import Random
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import anyio

from supervisors.lowlevel import Node, Policy, Tree, TreeEvent
from supervisors.utils import Watchable

from ..base import ActorStopped, Sliced, current_loop, linked_errors, run_in_slices, run_one_slice
from ..waitgraph import WaitNode
from .events import DeadLetter, Events, Sink, logger, summary
from .exits import ExitListeners
from .interceptor import Interceptor
from .message import ActorMessage
from .propagation import Propagator
from .signals import PausingWait
from .timers import Timers

if TYPE_CHECKING:
    from .inbox import Inbox
    from .turn_loop import TurnLoop

T = TypeVar("T")

DEAD_LETTERS_KEPT = 1000
_TRACEBACKS_KEPT = 50
# How many seconds a slow sink gets for its last events after an error or Ctrl-C.
_SHORT_GRACE = 0.5
_BURST = 200


class Plugin(Protocol):
    """A part of a system that has background tasks. Plug-ins are closed in reverse order."""

    def start(self) -> None: ...

    def close(self, grace: float) -> None:
        """Called when the last actor has stopped. Tasks may go on for `grace` more seconds."""


class Drainable(Protocol):
    """Something with work that a system should finish before it closes."""

    def has_pending_work(self, last_serial: int) -> bool: ...

    async def changed(self) -> None: ...


class Runtime(Tree):
    """The supervision tree of one system. The public `System` is a thin handle on it."""

    def __init__(
        self, policy: Policy, sinks: Iterable[Sink], note: Callable[[str, str], str]
    ) -> None:
        """`note` is `noted`, which makes a generated name the same in every run of a turn."""
        self.loop = current_loop()
        simulator = self.loop.simulator
        super().__init__(policy, logger, Random() if simulator is None else simulator.new_random())
        self.id = f"{self.random.getrandbits(48):012x}"
        self.now = self.loop.now
        self.events = Events(sinks, self.now)
        self.report_deadlock = self.events.deadlock
        self.timers = Timers()
        self.inboxes: dict[str, Inbox] = {}
        self.emptying: dict[Inbox, Sliced[None]] = {}
        """The closed inboxes that are still failing their messages, each with that work."""
        self.arrivals = Watchable()
        """Notified when a path becomes reachable."""
        self.waits_for_arrival: dict[str, dict[PausingWait, Callable[[], bool]]] = {}
        """Turns that wait for a path. Each is woken by the first arrival that passes its test."""
        self.exits = ExitListeners()
        self.direct_refs = simulator is None
        """Whether a ref may cache its inbox, and so skip the router and the simulator."""
        self.has_routes = False
        """Whether any route has been added to the router."""
        self.dead_letters: deque[DeadLetter] = deque(maxlen=DEAD_LETTERS_KEPT)
        self.leftover_threads: dict[WaitNode, None] = {}
        """The threads of cancelled tool calls that are still running."""
        self.classifiers: tuple[Callable[[BaseException], object], ...] = ()
        self.closed = self.drained = False
        self.ending = Watchable()
        """Notified when the last child has stopped."""
        self.sent = 0
        """The serial of the latest message."""
        self.burst = _BURST if simulator is None else simulator.choose_burst(_BURST)
        """How many messages a task may send, or an actor handle, before it lets others run."""
        self.yield_at = self.burst
        """The value of `sent` at which a sender must yield. Each actor that runs raises it."""

        self.plugins: list[Plugin] = []
        self.interceptor: Interceptor | None = None
        self.propagator: Propagator[Any] | None = None
        self.drainables: list[Drainable] = []
        """What `drain` waits for, besides the inboxes."""
        self.before_commit: list[Callable[[TurnLoop], None]] = []
        """Each can refuse a commit, by raising or by ending or interrupting the turn."""
        self.after_turn: list[Callable[[str, ActorMessage, str], None]] = []
        """Each is given the path, the message and the outcome, if events have any listener."""
        self._services: dict[object, Any] = {}
        self._note = note
        self._with_tracebacks: deque[BaseException] = deque()
        if simulator is not None:
            simulator.system_opened(self)

    def new_name(self, stem: str) -> str:
        return self._note(f"the name of {stem}", super().new_name(stem))

    # Extension points.

    def set_interceptor(self, interceptor: Interceptor) -> None:
        self.interceptor, self.events.on_event = interceptor, interceptor.event
        self.plugins.append(interceptor)
        self.direct_refs = False

    def service(self, make: Callable[[Runtime], T]) -> T:
        """Return this system's one result of `make`, which is called at the first request."""
        if make not in self._services:
            self._services[make] = make(self)
        service: T = self._services[make]
        return service

    def finish_in_background(self, work: Sliced[None]) -> None:
        """Do the first slice of the work now. If there are more slices, start a task for them."""
        if not run_one_slice(work):
            self.start_soon(partial(run_in_slices, work, self.loop.checkpoint))

    # Opening and closing.

    def start_services(self) -> None:
        self.start_soon(self.timers.run)
        for feed in self.events.feeds:
            self.start_soon(feed.run)
        for plugin in self.plugins:
            plugin.start()

    async def drain(self, seconds: float) -> None:
        """Wait for the messages accepted so far, and for the messages that their turns send."""
        last = self.sent

        def busy() -> list[Drainable]:
            # This must see all inboxes in one step, so it skips a sleeping actor without a call.
            awake = [it for it in self.inboxes.values() if not it.idle_waiters or it.is_shared]
            candidates: list[Drainable] = [*awake, *self.drainables]
            return [each for each in candidates if each.has_pending_work(last)]

        with anyio.move_on_after(seconds):
            while drainables := busy():
                for drainable in drainables:
                    while drainable.has_pending_work(last):
                        await drainable.changed()
        self.drained = True
        if self.loop.simulator is not None:
            self.loop.simulator.system_drained(self, last)

    async def before_closing(self) -> None:
        """The sinks and the plug-ins must get every dead letter."""
        await self.wait_until_emptied("")

    async def wait_until_emptied(self, top: str) -> None:
        """Wait until the closed inboxes at or below a path have failed all their messages."""
        for inbox in list(self.emptying):
            if not top or f"{inbox.path}/".startswith(f"{top}/"):
                await inbox.wait_until_emptied()

    def on_closed(self) -> None:
        self.closed = True
        self.ending.notify()
        self.timers.close()
        grace = min(self.root.policy.shutdown, math.inf if self.drained else _SHORT_GRACE)
        for plugin in reversed(self.plugins):
            plugin.close(grace)
        self.events.close(grace)

    def report(self, what: TreeEvent, node: Node, error: BaseException | None = None) -> None:
        if error is not None:
            self.loop.scrub(error)
            if what == "crash" and self.loop.simulator is not None:
                self.loop.simulator.child_crashed(node, error)
            super().report(what, node, error)
        # The hidden supervisor of an actor's children has no parent, and gets no events.
        if node.parent is not None:
            if self.interceptor is not None:
                self.interceptor.node_changed(what, node, error)
            self.events.emit(what, node.path, error=error)

    # Sending.

    async def end_burst(self) -> None:
        await self.loop.checkpoint()
        self.yield_at = self.sent + self.burst

    def find(self, path: str) -> Inbox:
        inbox = self.inboxes.get(path)
        if inbox is not None and not inbox.closed:
            return inbox
        raise self.absent(path)

    def absent(self, path: str) -> ActorStopped:
        """The error for a path that has no actor."""
        if self.closed:
            text = f"{path} ended with its system: use its ref inside the open_system block"
        else:
            text = f"{path} has stopped, or was never started: spawn an actor with that name"
        return ActorStopped(text, path)

    def arrived(self, path: str | None = None) -> None:
        """Call this when a path has become reachable. None stands for any number of paths."""
        self.arrivals.notify()
        for each in self.waits_for_arrival if path is None else [path]:
            for wait, has_arrived in self.waits_for_arrival.get(each, {}).items():
                if has_arrived():
                    wait.wake()

    def report_end_of_sleepers(self, top: str) -> None:
        """Tell the watchers of actors at or below a path that have ended while out of memory."""
        for path in [it for it in self.exits.by_path if f"{it}/".startswith(f"{top}/")]:
            if path not in self.inboxes and self.root.supervising:
                self.exits.report(path, None)

    # Dead letters.

    def add_dead_letter(
        self, path: str, message: ActorMessage, error: BaseException, *, logged: bool, id: str = ""
    ) -> None:
        """`logged` says that the error's traceback is already in the log."""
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
        if self.interceptor is not None:
            self.interceptor.dead_letter_added(letter, message, bool(id))
        self.list_dead_letter(letter, message, logged=logged)

    def list_dead_letter(self, letter: DeadLetter, message: ActorMessage, *, logged: bool) -> None:
        """Keep, log and emit the letter. `message` gives the run that its event belongs to."""
        path, name, sender, error = letter.path, letter.handler, letter.sender, letter.error
        origin = message.origin
        self.dead_letters.append(letter)
        self._limit_tracebacks(error)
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
            within=message.lineage(path, self.id),
            cause=None if origin is None else origin.turn,
        )

    def remove_dead_letter(self, id: str) -> None:
        others = (letter for letter in self.dead_letters if letter.id != id)
        self.dead_letters = deque(others, maxlen=DEAD_LETTERS_KEPT)

    def _limit_tracebacks(self, newest: BaseException) -> None:
        """A traceback keeps its actor alive, with the scratchpads of all its checkpoints."""
        kept = self._with_tracebacks
        if newest.__traceback__ is not None and not any(each is newest for each in kept):
            kept.append(newest)
        if len(kept) > _TRACEBACKS_KEPT:
            for each in linked_errors(kept.popleft()):
                each.with_traceback(None)  # A frozen error would refuse an assignment.


def runtime_of(node: Node) -> Runtime:
    assert isinstance(node.tree, Runtime)
    return node.tree


current_runtime: ContextVar[Runtime | None] = ContextVar("actorkit.current_runtime", default=None)
