"""What the core asks of the plug-in that makes actors durable, which is `actorkit.durable`."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterable
from typing import TYPE_CHECKING, Protocol, TypeVar

if TYPE_CHECKING:
    from mailboxes.mailbox import Overflow
    from supervisors.branch import Branch
    from supervisors.node import Node
    from supervisors.policy import Restart

    from .cell import Factory
    from .events import DeadLetter
    from .routes import Route

T = TypeVar("T")


class Drainable(Protocol):
    """Something with work that a system should finish before it closes."""

    def has_pending_work(self, last_serial: int) -> bool: ...
    async def changed(self) -> None: ...


class EffectLog(Protocol):
    """Remembers what a turn has done, so that the turn repeats nothing when it runs again."""

    @property
    def route(self) -> Route:
        """The route for every message that the turn sends."""

    def note(self, name: str, value: T) -> T:
        """Return the JSON value that an earlier run noted here, or else note this value."""

    def did_before(self, name: str) -> bool:
        """Return whether an earlier run came to this point, and note that this run has."""


class Durability(Protocol):
    """Does the part of each `System` method that concerns durable actors."""

    async def spawn(
        self,
        parent: Branch,
        path: str,
        factory: Factory,
        capacity: int,
        overflow: Overflow,
        rules: tuple[Restart, float, float],
    ) -> None: ...
    async def start_family(
        self, parent: Branch, path: str, factory: Factory, awake: int, idle: float, capacity: int
    ) -> None: ...
    def is_family(self, node: Node) -> bool: ...
    def member_keys(self, path: str) -> AsyncIterator[str]: ...
    def is_member(self, path: str) -> bool:
        """Whether the path is directly below a family, even one that is stopping."""

    def can_wake(self, path: str) -> bool:
        """Whether an actor with this path is started on demand in this process."""

    async def wake(self, path: str, patience: float | None) -> None:
        """Start the actor if `can_wake`. It stays in memory until the caller's next await."""

    async def erase(self, path: str) -> None: ...
    async def purge(self, path: str, sessions: Iterable[str], failure_patterns: bool) -> None: ...
    def earlier_dead_letters(self) -> list[DeadLetter]: ...
    async def retry_dead_letter(self, id: str) -> bool:
        """Send a dead letter again. Returns False if the plug-in has no letter with this id."""

    def new_name(self, stem: str) -> str:
        """Return a name that no earlier process has used, because refs outlive a process."""

    def drainables(self) -> Iterable[Drainable]: ...
    def start_services(self) -> None: ...
    def close(self) -> None: ...
