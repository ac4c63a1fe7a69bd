"""Erlang-style supervision trees over any async function, for any anyio program."""

from .errors import GaveUp
from .handles import Child, Supervisor, open_supervisor
from .incarnation import until_stopped
from .policy import Backoff, RestartBudget

__all__ = [
    "Backoff",
    "Child",
    "GaveUp",
    "RestartBudget",
    "Supervisor",
    "open_supervisor",
    "until_stopped",
]
