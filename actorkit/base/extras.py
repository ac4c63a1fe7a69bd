"""Explains which extra to install when an optional dependency is missing."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str, feature: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        text = f'{feature} needs {error.name}: in a clone, pip install ".[{extra}]"'
        raise ImportError(text) from None
