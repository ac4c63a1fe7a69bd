from collections.abc import Iterable, Iterator

from .stored_names import stored_as


class _ActorError(Exception):
    def __init__(self, text: str, path: str = "") -> None:
        super().__init__(text)
        self.path = path


@stored_as("actorkit.core.errors.ActorCrashed")
class ActorCrashed(_ActorError):
    """The turn that was to answer failed or timed out. The reason is the `__cause__`."""


@stored_as("actorkit.core.errors.ActorStopped")
class ActorStopped(_ActorError):
    """No actor has this path now, or it was stopped before it could answer."""


@stored_as("actorkit.core.errors.Interrupted")
class Interrupted(_ActorError):
    """The message was interrupted, in its turn or before it."""


@stored_as("actorkit.core.errors.Deadlock")
class Deadlock(Exception):
    """Every way forward is blocked. `cycle` names the actors and semaphores involved."""

    def __init__(self, text: str, cycle: Iterable[str] = ()) -> None:
        super().__init__(text)
        self.cycle = list(cycle)


@stored_as("actorkit.core.errors.StreamRestarted")
class StreamRestarted(Exception):
    """The turn behind a stream runs again. Drop the chunks read so far, and go on reading."""


@stored_as("actorkit.core.errors.StoreError")
class StoreError(Exception):
    """The store cannot be opened, read or written. A write that raises this has changed nothing."""


@stored_as("actorkit.core.errors.DataError")
class DataError(ValueError):
    """A value cannot be stored as it is, or stored data no longer fits its declared type."""


@stored_as("actorkit.core.errors.OutcomeUnknown")
class OutcomeUnknown(Exception):
    """An earlier run of this turn began the call, and nobody knows whether it took effect."""


@stored_as("actorkit.core.errors.ReplayDiverged")
class ReplayDiverged(Exception):
    """A turn that runs again has left its recorded path, and might repeat an effect."""


class NotRecorded(Exception):
    """Finished work is gone through again, and one of its calls has no finished record."""


def linked_errors(error: BaseException) -> Iterator[BaseException]:
    """It and, once each, its causes, contexts, members and the errors among its arguments."""
    seen, waiting = {id(error)}, [error]
    while waiting:
        yield (current := waiting.pop())
        members = current.exceptions if isinstance(current, BaseExceptionGroup) else ()
        for other in (current.__cause__, current.__context__, *members, *current.args):
            if isinstance(other, BaseException) and id(other) not in seen:
                seen.add(id(other))
                waiting.append(other)
