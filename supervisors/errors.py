from collections.abc import Iterator, Sequence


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


def lone_error(error: BaseException) -> BaseException:
    """The error itself, out of any groups that hold nothing else."""
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return error


def as_one_error(errors: Sequence[BaseException], title: str) -> BaseException:
    return errors[0] if len(errors) == 1 else BaseExceptionGroup(title, errors)


def leaves(error: BaseException) -> Iterator[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        for member in error.exceptions:
            yield from leaves(member)
    else:
        yield error
