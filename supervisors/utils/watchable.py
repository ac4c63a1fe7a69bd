"""Waiting for a change of state."""

import anyio


class Watchable:
    """Lets tasks wait for a change of state, at no cost while none does."""

    __slots__ = ("watched",)

    def __init__(self) -> None:
        self.watched: anyio.Event | None = None

    async def changed(self) -> None:
        if self.watched is None:
            self.watched = anyio.Event()
        await self.watched.wait()

    def notify(self) -> None:
        if self.watched is not None:
            self.watched.set()
            self.watched = None
