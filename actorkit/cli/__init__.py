"""The `actorkit` command."""

from .commands import main

__all__ = ["main"]
