"""Lets a subclass from the first release keep a name that its base class has gained since."""

from __future__ import annotations

from collections.abc import Iterable

from typing_extensions import Format, get_annotations


def keep_own_names(cls: type, added_names: Iterable[str]) -> None:
    """Prevent actorkit's newer attributes from replacing those that the user has declared."""
    if _is_ours(cls):
        return
    annotations = get_annotations(cls, format=Format.FORWARDREF)
    for name in added_names:
        owners = [base for base in cls.__mro__ if name in vars(base)]
        if not owners or not _is_ours(owners[0]):
            continue
        if mixin := next((base for base in owners if not _is_ours(base)), None):
            setattr(cls, name, vars(mixin)[name])  # As in `class Mine(Actor, Mixin)`.
        elif name in annotations:
            setattr(cls, name, _WithoutDefault(name, vars(owners[0])[name]))


def _is_ours(cls: type) -> bool:
    return cls.__module__.startswith("actorkit.")


class _WithoutDefault:
    """Hides an inherited attribute from `dataclass`, which would take it as a field's default."""

    def __init__(self, name: str, inherited: object) -> None:
        self._name, self._inherited = name, inherited

    def __get__(self, instance: object, owner: type) -> object:
        if instance is None:
            raise AttributeError(f"{owner.__name__} declares {self._name} without a value")
        bind = getattr(self._inherited, "__get__", None)
        return self._inherited if bind is None else bind(instance, owner)
