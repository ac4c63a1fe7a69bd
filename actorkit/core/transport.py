"""What a system needs from its cluster. `actorkit.cluster` implements it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

if TYPE_CHECKING:
    from supervisors.branch import Branch

    from ..codec import Arguments, Json
    from .cell import Cell
    from .durable.family import Members
    from .durable.subject import Subject
    from .inbox import Inbox
    from .message import Options
    from .signals import Signal
    from .stream import Chunks

T = TypeVar("T")


class Transport(Protocol):
    def routes(self, path: str) -> bool:
        """Whether the actor may be on any node. Then all that is sent to it comes here."""

    def is_durable(self, path: str) -> bool: ...
    async def tell(self, path: str, method: Any, given: Arguments, options: Options) -> None: ...
    async def ask(self, path: str, method: Any, given: Arguments, options: Options) -> Any: ...
    def stream(
        self, path: str, method: Any, given: Arguments, options: Options
    ) -> AbstractAsyncContextManager[Chunks[Any]]: ...
    async def signal(
        self, path: str, signal: Signal[T], value: T, id: object, options: Options
    ) -> None: ...
    async def order(self, path: str, verb: str, argument: Json = None) -> Any:
        """Have the actor's node interrupt, stop, join, erase or purge it."""

    def offered(self) -> list[str]:
        """The paths of the families, actors, tasks and pools that any node has started."""

    async def forget_on_other_nodes(self, subject: Subject) -> None:
        """Have every other node call `Purger.forget_here`, and wait until each has."""

    def place_family(self, family: Members) -> None: ...
    def place_pool(self, inbox: Inbox) -> None: ...
    async def place_actor(self, parent: Branch, path: str, make: Callable[[], Cell]) -> None: ...
    async def alone(
        self, path: str, work: Callable[..., Awaitable[None]], task_status: Any
    ) -> None:
        """Run a supervised task's function on one node at a time."""

    async def settle(self) -> None:
        """Take this node's share of what it has just placed."""

    async def update(self, owner: str, change: Callable[[Json], Json]) -> Json:
        """Compare and set, until it succeeds. `change` returns None to leave it as it is."""

    async def claim(self, name: str, indexes: list[int]) -> tuple[int, Callable[[], None]]:
        """Wait for one of these slots of a semaphore. Returns it, and what gives it back."""

    def listen(self, topic: str, take: Callable[[Json], Awaitable[None]]) -> None: ...
    def broadcast(self, topic: str, data: Json) -> None: ...
    def close(self) -> None: ...
