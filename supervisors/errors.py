from collections.abc import Sequence


class GaveUp(Exception):
    """A child spent its restart budget. The last crash is the `__cause__`.

    `path` names the child, and `crashes` holds the errors inside the window, oldest first.
    """

    def __init__(self, text: str, path: str = "", crashes: Sequence[BaseException] = ()) -> None:
        super().__init__(text)
        self.path = path
        self.crashes = tuple(crashes)


class NotRunning(RuntimeError):
    """A start failed because the child or its supervisor was stopped."""
