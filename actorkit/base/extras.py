from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str, user: str) -> Iterator[None]:
    """Around the import of an optional dependency."""
    try:
        yield
    except ModuleNotFoundError as error:
        text = f'{user} needs {error.name}: in a clone, pip install ".[{extra}]"'
        raise ImportError(text) from None
