"""The errors that a supervision tree raises."""

from collections.abc import Sequence


class GaveUp(Exception):
    """A child crashed more often than its restart budget allows. `__cause__` is the last crash.

    Attributes:
        path: The path of the child.
        crashes: The errors in the budget's window, oldest first.
    """

    def __init__(self, text: str, path: str = "", crashes: Sequence[BaseException] = ()) -> None:
        super().__init__(text)
        self.path = path
        self.crashes = tuple(crashes)


class NotRunning(RuntimeError):
    """A start failed because the child or its supervisor was stopped."""
