"""What a journal needs from its message and from its actor.

`StoredMessage` and `StoreCommitter` in `actorkit.durable` implement these two protocols.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from ..base import DataError, StoreError
from ..core import ActorMessage, TurnLoop
from ..store import Change, Write


class JournaledMessage(Protocol):
    """The stored message whose turn the journal records."""

    key: str
    message: ActorMessage

    @property
    def turn(self) -> str:
        """The id of the turn, which is the prefix of the keys of the journal's records."""

    @property
    def is_stored(self) -> bool: ...

    @property
    def is_interrupted(self) -> bool:
        """An interrupted turn may still read its recorded results, but makes no new call."""

    def write(self, changes: Sequence[Change]) -> Write:
        """Write the changes, and the message too if it is not stored yet."""

    def end_isolation(self) -> None:
        """Let other turns that are suspected of killing the process run beside this turn."""

    def reset_crash_count(self) -> None:
        """Stop blaming this turn if the process dies, because it only waits for another turn."""


class TurnControl(Protocol):
    """The committer of the actor that runs the turn."""

    turn_loop: TurnLoop

    @property
    def running(self) -> JournaledMessage | None:
        """The message whose handler is running."""

    def hold_back(self, error: StoreError | DataError) -> None:
        """Cancel the turn because of a storage error, and keep the message for a later run."""

    def is_held_back(self) -> bool: ...

    def limit_catching_up(self) -> None:
        """Set the time limit of an interrupted turn that is still reading its recorded results."""

    async def stop_at_new_call(self) -> None:
        """Cancel the interrupted turn, once its other tasks have read their recorded results.

        This method returns only inside a shielded scope, so that clean-up code can still make
        calls.
        """

    async def wait_if_about_to_stop(self) -> None:
        """Wait to be cancelled, if a shutdown or the restart of a group will reach this actor.

        The actors that the turn calls may be stopped first. The errors of those calls must not
        become the outcome of the turn.
        """

    async def cancel_if_caused_by_stop(self, error: BaseException) -> None:
        """Cancel the turn, to run it again later, if `error` only says that actors are stopping."""
