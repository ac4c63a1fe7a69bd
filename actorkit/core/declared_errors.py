from supervisors.errors import leaves

from .events import summary
from .handlers import Handler


def declared_among(error: BaseException, handler: Handler) -> BaseException | None:
    """The error to give to the asker, if the handler expects all that a task group wraps.

    It is never a group, or the asker's `except` would depend on how many branches failed at once.
    """
    if isinstance(error, handler.raises):
        return error
    first, *others = errors = list(leaves(error))
    if not all(isinstance(each, handler.raises) for each in errors):
        return None
    for other in others:
        first.add_note(f"Raised at the same time: {summary(other)}")
    return first
