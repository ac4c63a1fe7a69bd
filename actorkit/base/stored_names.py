"""The names under which actorkit's own classes and functions appear in stored data.

A record's `$type`, an error's module and class, and the digest of a call all contain a name.
Each such name is written out in `@stored_as`, so the class or function itself can be renamed or
moved without breaking unfinished turns. Never change the text of a released name.
"""

from collections.abc import Callable
from typing import TypeVar

from mailboxes import MailboxClosed, MailboxEmpty, MailboxFull
from supervisors import GaveUp
from supervisors.lowlevel import NotRunning

T = TypeVar("T")

_ATTRIBUTE = "__actorkit_stored_as__"


def stored_as(name: str) -> Callable[[T], T]:
    """Set the stored name of a class or function. An exception's name includes its module."""

    def decorate(definition: T) -> T:
        setattr(definition, _ATTRIBUTE, name)
        return definition

    return decorate


def explicit_name(definition: object) -> str | None:
    """Return the name that was given to `@stored_as`. A subclass does not inherit it."""
    return getattr(definition, "__dict__", {}).get(_ATTRIBUTE)


def stored_class_name(cls: type) -> str:
    return explicit_name(cls) or cls.__name__


def stored_error_name(cls: type[BaseException]) -> tuple[str, str]:
    """Return the module and the qualified name under which errors of this class are stored."""
    own = cls.__module__, cls.__qualname__
    for base in cls.__mro__:  # Masking a secret gives an error a subclass of the same name.
        if (base.__module__, base.__qualname__) == own and (name := explicit_name(base)):
            module, _, class_name = name.rpartition(".")
            return module, class_name
    return own


# These two packages do not depend on actorkit, so their errors are named here.
stored_as("mailboxes.errors.MailboxClosed")(MailboxClosed)
stored_as("mailboxes.errors.MailboxEmpty")(MailboxEmpty)
stored_as("mailboxes.errors.MailboxFull")(MailboxFull)
stored_as("supervisors.errors.GaveUp")(GaveUp)
stored_as("supervisors.errors.NotRunning")(NotRunning)
