"""`System`, the handle that `open_system` gives."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

from supervisors.lowlevel import SupervisorNode, child_path
from supervisors.utils import check_count, check_name, check_seconds

from ..base import ActorStopped
from ..core import (
    DEAD_LETTERS_KEPT,
    DeadLetter,
    Ref,
    Runtime,
    current_effect_log,
    join_node,
    noted,
)
from ..durable import (
    DeadLetterStore,
    Eraser,
    Purger,
    Records,
    start_family,
    storage_for,
    storage_of,
)
from .family import Family
from .parent import Parent, check_factory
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
        """The last 1,000 told messages that failed or could not be delivered, oldest first.

        Only the last 50 keep their tracebacks.
        """
        letters = list(self._runtime.dead_letters)
        if storage_of(self._runtime):
            letters = self._runtime.service(DeadLetterStore).of_earlier_systems() + letters
        return letters[-DEAD_LETTERS_KEPT:]

    async def retry(self, letter_id: str) -> None:
        """Send a dead letter again, and remove it from `dead_letters`.

        A durable turn keeps the results of the calls that had succeeded, and repeats the others.

        Args:
            letter_id: The `id` of a `DeadLetter`.

        Raises:
            LookupError: There is no such dead letter.
            ActorStopped: The letter's actor is not running.
            TypeError: `letter_id` is not text, or the actor no longer has the letter's handler.

        If the call is cancelled, the letter is either still a dead letter or has been sent.
        """
        if not isinstance(letter_id, str):
            raise TypeError(f"write retry(letter.id), not retry({letter_id!r})")
        runtime = self._runtime
        if storage_of(runtime) and await runtime.service(DeadLetterStore).retry(letter_id):
            return
        letter = next((each for each in runtime.dead_letters if each.id == letter_id), None)
        if letter is None:
            raise LookupError(f"there is no dead letter {letter_id!r}: was it sent again already?")
        if (handler := runtime.find(letter.path).handler_named(letter.handler)) is None:
            raise TypeError(f"{letter.path} has no handler {letter.handler} any more")
        runtime.remove_dead_letter(letter_id)
        try:
            ref: Ref[object] = Ref(runtime, letter.path)
            await ref.tell(handler.function, *letter.args, **letter.kwargs)
        except BaseException:
            runtime.dead_letters.append(letter)
            raise

    async def family(
        self,
        factory: Callable[[], A],
        *,
        name: str,
        awake: int = 1000,
        idle: float = 60,
        capacity: int = 1024,
        shards: int | None = None,
    ) -> Family[A]:
        """Start a family: one durable actor for each key, in memory only while it has work.

        A member is woken by a message, a timer or an unfinished turn.

        Args:
            factory: The members' class, or a function that returns a new instance.
            name: The family's path. A member's path is this name, a slash and its key.
            awake: How many members to keep in memory. Idle members leave early to keep this limit.
            idle: After how many seconds without work a member leaves memory.
            capacity: How many messages each member's mailbox holds.
            shards: Into how many parts a cluster splits the family, from 1 to 4,096. A part runs
                on one node. The number is stored with the family, and cannot be changed. By
                default it is the stored number, or 64 for a new family.

        Returns:
            The `Family`, which gives a ref for each key.

        Raises:
            ValueError: An option is invalid, the name is in use, the system has no store, or
                `shards` differs from the stored number.
            StoreError: The number of shards cannot be read or stored.

        If the call is cancelled, no stored data is lost. In a cluster, the family may already have
        started.
        """
        storage, parent = storage_for(self._runtime, "a family"), self._actorkit_supervisor()
        check_name(name)
        check_factory(path := child_path(parent, name, ""), factory)
        check_count(f"{path}: awake", awake)
        check_count(f"{path}: capacity", capacity)
        check_seconds(f"{path}: idle", idle, zero=True)
        # A refused call must not store a number of shards. A re-run adopts its earlier family.
        if name in parent.children and current_effect_log() is None:
            raise ValueError(f"{path} already exists: use that one, or choose another name")
        count = await start_family(storage, parent, path, factory, awake, idle, capacity, shards)
        return Family(self._runtime, path, count)

    def records(self, path: str) -> Records:
        """Return a table of JSON values in the store, for data that is not part of any turn.

        Args:
            path: Who owns the records, such as `ref.path` or `"cache"`. No actor needs to have
                this path. `erase` and `purge` of the path delete the records.

        Returns:
            The `Records` of that path.

        Raises:
            TypeError: `path` is not a path.
            ValueError: The system has no store.
        """
        return Records(self._runtime, path)

    async def erase(self, path: str) -> None:
        """Delete the stored state at a path and below it, so that an actor there starts empty.

        This covers actors and their children, the members of a family, jobs, heartbeats and
        pipelines, with their notes, their `records` and the messages that wait for them. The trace
        and the dead letters stay; `purge` removes those too.

        Args:
            path: The path to erase, such as `ref.path`. Nothing at or below it may be running.
                A member of a family may be asleep.

        Raises:
            ValueError: Something at or below the path is running, or the system has no store.
            TypeError: `path` is not a path.
            StoreError: The store cannot be written.

        If the call fails or is cancelled, some actors may remain. Call it again to finish.
        """
        await self._runtime.service(Eraser).erase(path)

    async def purge(
        self, path: str, *, sessions: Iterable[str] = (), failure_patterns: bool = False
    ) -> None:
        """Remove a person's data permanently.

        This deletes all that `erase` does, and also the dead letters sent to or from the path and
        every traced run in which it took part. A SQLite file is then rewritten, so that none of
        the deleted bytes remain in it. Other writes wait for that.

        Args:
            path: The person's actor, such as `users["ann"].path`. A member of a family is stopped
                if it is awake. Anything else at or below the path must be stopped first.
            sessions: The ids of the person's sessions. Their values, turns, notes, dead letters
                and traced runs are deleted too.
            failure_patterns: Whether to delete all that `Adaptive` tools have learned, because it
                quotes errors. By default, only what contains the path is deleted.

        Raises:
            ValueError: Something at or below the path is still running, the caller is at or
                below the path, or the system has no store.
            TypeError: `path` is not a path, or `sessions` is not a collection of ids.
            StoreError: The store cannot be written, or a reader keeps SQLite from clearing its log.

        If the call fails or is cancelled, some data may remain. Call it again to finish.
        """
        await self._runtime.service(Purger).purge(path, sessions, failure_patterns)

    def now(self) -> float:
        """Return the seconds since the epoch. A durable turn that runs again gets the same time."""
        return noted("now", self._runtime.now())

    def new_id(self) -> str:
        """Return 32 random hex digits. A durable turn that runs again gets the same digits."""
        return noted("new_id", f"{self._runtime.random.getrandbits(128):032x}")

    def lookup(self, cls: type[A], path: str) -> Ref[A]:
        """Return a ref for a path. The actor need not exist yet.

        Args:
            cls: The class of the actor.
            path: Its path, such as `writer` or `team/writer`.

        Returns:
            A ref that reaches whichever actor has the path when the ref is used.

        Raises:
            TypeError: The path is invalid, or has an actor of another class.
        """
        if not (isinstance(cls, type) and isinstance(path, str) and all(path.split("/"))):
            raise TypeError(f"write lookup(Writer, 'team/writer'), not lookup({cls!r}, {path!r})")
        inbox = self._runtime.inboxes.get(path)
        if inbox is not None and not issubclass(inbox.actor_class, cls):
            raise TypeError(f"{path} is a {inbox.actor_class.__name__}, not a {cls.__name__}")
        return Ref(self._runtime, path)

    def tree(self) -> TreeNode:
        """Return the supervision tree at this moment, with queue lengths and who waits for what.

        Returns:
            The root, which does not change afterwards. Print it to draw the tree.
        """
        return tree_of(self._runtime)

    async def join(self) -> None:
        """Wait until no actor or task is left. Cancelling this call ends only the wait.

        Raises:
            Deadlock: The caller is itself an actor or a task that the call would wait for.
        """
        await join_node(self._runtime.root)

    def _actorkit_supervisor(self) -> SupervisorNode:
        if self._runtime.closed:
            raise ActorStopped("this system has closed: use it inside its open_system block")
        return self._runtime.root
