from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeVar

from supervisors.branch import Branch

from . import supervised
from .errors import ActorStopped
from .events import DeadLetter
from .parent import Parent
from .ref import Ref
from .runtime import Runtime
from .tree import TreeNode, tree_of

if TYPE_CHECKING:
    from .actor import Actor

A = TypeVar("A", bound="Actor[Any]")


class System(Parent):
    """The root of a tree of actors. `open_system` makes one."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def __eq__(self, other: object) -> bool:
        return isinstance(other, System) and other._runtime is self._runtime

    def __hash__(self) -> int:
        return hash(self._runtime)

    @property
    def dead_letters(self) -> list[DeadLetter]:
        """The last 1,000 told messages that failed or could not be delivered, oldest first."""
        return list(self._runtime.dead_letters)

    def lookup(self, cls: type[A], path: str) -> Ref[A]:
        """A ref for a path, such as `writer` or `team/writer`. The actor need not exist yet."""
        if not (isinstance(cls, type) and isinstance(path, str) and all(path.split("/"))):
            raise TypeError(f"write lookup(Writer, 'team/writer'), not lookup({cls!r}, {path!r})")
        inbox = self._runtime.inboxes.get(path)
        if inbox is not None and not issubclass(inbox.actor_class, cls):
            raise TypeError(f"{path} is a {inbox.actor_class.__name__}, not a {cls.__name__}")
        return Ref(self._runtime, path)

    def tree(self) -> TreeNode:
        """The supervision tree at this moment, with queue lengths and who waits for what."""
        return tree_of(self._runtime)

    async def join(self) -> None:
        """Wait until no actor or task is left."""
        await supervised.join(self._runtime.root)

    def _children_branch(self) -> Branch:
        if self._runtime.closed:
            raise ActorStopped("this system has closed: use it inside its open_system block")
        return self._runtime.root
