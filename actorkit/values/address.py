from __future__ import annotations

from ..base import stored_as


@stored_as("Ref")
class Address:
    """A value that stands for something else by its path. It is stored as that path.

    `Ref` is the only subclass. The codec uses this class to recognise refs without importing them.
    """

    __slots__ = ("_path",)

    _path: str

    @property
    def path(self) -> str:
        return self._path
