"""The erasures that are in progress. Nothing may wake an actor or deliver to it meanwhile."""

from supervisors.utils import Watchable

from .subject import is_within


class Erasures(Watchable):
    """It notifies its watchers whenever an erasure ends."""

    def __init__(self) -> None:
        super().__init__()
        self.paths: list[str] = []
        self.begun = 0
        """How many erasures have begun. What was read before the last one may be deleted."""

    def overlaps(self, path: str) -> bool:
        """Whether the path is being erased, in whole or in part."""
        return any(is_within(path, it) or is_within(it, path) for it in self.paths)

    async def wait_for(self, path: str) -> None:
        while self.overlaps(path):
            await self.changed()
