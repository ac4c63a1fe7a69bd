"""Supervised actors for AI agents and their tools, on asyncio and trio."""

from mailboxes import MailboxFull
from supervisors import Backoff, GaveUp, RestartBudget

from .core.actor import Actor
from .core.checkpoints import Checkpoint
from .core.errors import ActorCrashed, ActorStopped, Deadlock, Interrupted
from .core.events import DeadLetter, Event
from .core.handlers import handler, query
from .core.log import Log
from .core.parent import Parent, Supervisor
from .core.ref import Ref
from .core.signals import Signal
from .core.system import System
from .core.table import Table
from .core.tree import TreeNode
from .flow.board import Board
from .flow.branches import gather, race
from .flow.pipeline import Pipeline
from .flow.pool import Pool
from .flow.results import Done, Failed
from .flow.topic import Topic
from .opening import open_system
from .tools.progress import report_progress
from .tools.retry import Retry
from .tools.semaphore import Semaphore
from .tools.tool import Tool, tool

__all__ = [
    "Actor",
    "ActorCrashed",
    "ActorStopped",
    "Backoff",
    "Board",
    "Checkpoint",
    "DeadLetter",
    "Deadlock",
    "Done",
    "Event",
    "Failed",
    "GaveUp",
    "Interrupted",
    "Log",
    "MailboxFull",
    "Parent",
    "Pipeline",
    "Pool",
    "Ref",
    "RestartBudget",
    "Retry",
    "Semaphore",
    "Signal",
    "Supervisor",
    "System",
    "Table",
    "Tool",
    "Topic",
    "TreeNode",
    "gather",
    "handler",
    "open_system",
    "query",
    "race",
    "report_progress",
    "tool",
]
