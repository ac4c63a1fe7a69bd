"""The base class by which the lower layers recognise a `Ref` without importing it."""

from ..base import stored_as


@stored_as("Ref")
class Address:
    """A reference that is stored as its path. `Ref` is the only subclass."""

    __slots__ = ("_path",)

    _path: str

    @property
    def path(self) -> str:
        """The names of the actor's ancestors and its own name, joined with slashes."""
        return self._path
