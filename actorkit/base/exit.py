"""`Exit`, which tells a watcher that another actor has ended."""

from typing import Literal

import attrs

from .stored_names import stored_as


@stored_as("Exit")
@attrs.frozen
class Exit:
    """Says that a watched actor has ended permanently. See `Actor.watch`.

    Attributes:
        path: The path of the actor that has ended.
        error: The error of the actor's last crash, or None for the other reasons. If the watcher is
            durable or on another node, this is a copy without a traceback.
        reason: `"stopped"` if the actor was stopped, by `stop` or with its parent, or was erased
            while it was asleep. `"crashed"` if it crashed, and is temporary or has spent its
            restart budget. `"absent"` if no actor had the path.
    """

    path: str
    error: Exception | None
    reason: Literal["stopped", "crashed", "absent"]

    def _actorkit_identity(self) -> list[str]:
        """A turn that runs again has a copy of the error, which must not change a call's digest."""
        return [self.path, self.reason]
