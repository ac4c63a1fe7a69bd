from __future__ import annotations

from typing import Generic, TypeVar
from urllib.parse import quote, unquote

from .ref import Ref
from .runtime import Runtime

A_co = TypeVar("A_co", covariant=True)

_LONGEST_KEY = 1000


class Family(Generic[A_co]):
    """Durable actors by key: `family["ann"]` is a ref, whether or not that member is awake."""

    def __init__(self, runtime: Runtime, path: str) -> None:
        self._runtime = runtime
        self._path = path

    def __repr__(self) -> str:
        return f"<Family {self._path}>"

    def __getitem__(self, key: str) -> Ref[A_co]:
        if not isinstance(key, str):
            raise TypeError(f"{self._path}: a key is text, not {type(key).__name__}: use str(key)")
        if not 0 < len(key) <= _LONGEST_KEY:
            raise ValueError(f"{self._path}: a key has 1 to {_LONGEST_KEY:,} characters")
        return Ref(self._runtime, f"{self._path}/{name_for(key)}")


def name_for(key: str) -> str:
    """Any text may be a key, so what a path cannot hold is percent-encoded."""
    return "".join(
        quote(char, safe="", errors="surrogatepass")
        if char in "%/" or not char.isprintable()
        else char
        for char in key
    )


def key_for(name: str) -> str:
    return unquote(name, errors="surrogatepass")
