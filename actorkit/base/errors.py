"""The exceptions that several folders raise."""

from collections.abc import Iterable, Iterator

from .stored_names import stored_as


class _ActorError(Exception):
    def __init__(self, text: str, path: str = "") -> None:
        super().__init__(text)
        self.path = path


@stored_as("actorkit.core.errors.ActorCrashed")
class ActorCrashed(_ActorError):
    """The turn that should have answered failed or timed out. `__cause__` is the reason.

    Attributes:
        path: The path of the actor.
    """


@stored_as("actorkit.core.errors.ActorStopped")
class ActorStopped(_ActorError):
    """No actor has the path now, or the actor was stopped before it could answer.

    Attributes:
        path: The path of the actor.
    """


@stored_as("actorkit.core.errors.Interrupted")
class Interrupted(_ActorError):
    """The message was interrupted before or during its turn.

    Attributes:
        path: The path of the actor.
    """


@stored_as("actorkit.core.errors.Deadlock")
class Deadlock(Exception):
    """Tasks wait for each other, and none of them can continue.

    The error's text shows each wait and its line. If this error ends a turn, the turn is rolled
    back, the asker gets the error, and the actor does not crash.

    Attributes:
        cycle: The names of the actors and semaphores that are involved.
    """

    def __init__(self, text: str, cycle: Iterable[str] = ()) -> None:
        super().__init__(text)
        self.cycle = list(cycle)


@stored_as("actorkit.core.errors.StreamRestarted")
class StreamRestarted(Exception):
    """The turn that produces a stream is running again from the start.

    Discard the chunks that you have read so far, and continue reading.
    """


@stored_as("actorkit.core.errors.StoreError")
class StoreError(Exception):
    """The store cannot be opened, read or written. A write that raises this has changed nothing."""


@stored_as("actorkit.core.errors.DataError")
class DataError(ValueError):
    """A value cannot be stored unchanged, or stored data no longer fits its declared type."""


@stored_as("actorkit.core.errors.OutcomeUnknown")
class OutcomeUnknown(Exception):
    """An earlier run of this turn began the call, and nobody knows whether it took effect."""


@stored_as("actorkit.core.errors.ReplayDiverged")
class ReplayDiverged(Exception):
    """A turn that runs again no longer matches its recorded calls, and might repeat an effect."""


class NotRecorded(Exception):
    """Finished work is being replayed, but one of its calls has no record of a result."""


def linked_errors(error: BaseException) -> Iterator[BaseException]:
    """Yield the error, and each error reached through causes, contexts, groups or arguments."""
    seen, pending = {id(error)}, [error]
    while pending:
        yield (current := pending.pop())
        members = current.exceptions if isinstance(current, BaseExceptionGroup) else ()
        for other in (current.__cause__, current.__context__, *members, *current.args):
            if isinstance(other, BaseException) and id(other) not in seen:
                seen.add(id(other))
                pending.append(other)
