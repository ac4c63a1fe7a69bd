"""What a journal needs from its message and from its actor. `actorkit.durable` implements both."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from ..base import DataError, StoreError
from ..core import Message, TurnLoop
from ..store import Change, Write


class JournaledMessage(Protocol):
    """The stored message whose turn the journal records."""

    key: str
    message: Message

    @property
    def turn(self) -> str:
        """Begins the keys of the journal's records."""

    @property
    def is_stored(self) -> bool: ...

    @property
    def is_interrupted(self) -> bool:
        """If so, its turn may still read its recorded results, but makes no further call."""

    def write(self, changes: Sequence[Change]) -> Write:
        """Write the changes, and the message too if it is not stored yet."""

    def end_isolation(self) -> None:
        """The turn has made progress, so it is no longer suspected of killing the process."""

    def reset_crash_count(self) -> None:
        """The turn waits for another, so it is not to blame if the process dies now."""


class TurnControl(Protocol):
    """The committer of the actor that runs the turn."""

    turn_loop: TurnLoop

    @property
    def running(self) -> JournaledMessage | None:
        """The message whose handler is running."""

    def hold_back(self, error: StoreError | DataError) -> None:
        """Cancel the turn for a reason that is not its own, and keep its message."""

    def is_held_back(self) -> bool: ...

    def limit_catching_up(self) -> None:
        """Set the time limit of an interrupted turn that is still reading its recorded results."""

    async def stop_at_new_call(self) -> None:
        """Cancel the interrupted turn, once its other tasks have read their results.

        It returns only inside a shielded scope, so that a clean-up can still make its calls.
        """

    async def wait_if_about_to_stop(self) -> None:
        """Wait to be cancelled, if a shutdown or the restart of a group will reach this actor.

        The actors that a turn calls may be stopped first. Their errors must not become its outcome.
        """

    async def cancel_if_caused_by_stop(self, error: BaseException) -> None:
        """Cancel the turn if `error` only says that actors are being stopped. It will run again."""
