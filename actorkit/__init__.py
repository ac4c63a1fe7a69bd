"""Supervised actors for AI agents and their tools, on asyncio and trio."""

from mailboxes import MailboxFull
from supervisors import Backoff, GaveUp, RestartBudget

from .base import (
    ActorCrashed,
    ActorStopped,
    DataError,
    Deadlock,
    Interrupted,
    OutcomeUnknown,
    ReplayDiverged,
    StoreError,
    StreamRestarted,
)
from .core.actor import Actor
from .core.checkpoints import Checkpoint
from .core.events import DeadLetter, Event
from .core.family import Family
from .core.handlers import handler, query
from .core.parent import Parent, Supervisor
from .core.ref import Ref
from .core.signals import Signal
from .core.system import System
from .core.tree import TreeNode
from .durable.store import Retention, Store
from .flow.board import Board
from .flow.branches import gather, named_branch, race
from .flow.pipeline import Pipeline
from .flow.pool import Pool
from .flow.results import Done, Failed
from .flow.topic import Topic
from .opening import open_system
from .store.memory import MemoryStore
from .store.postgres import PostgresStore
from .store.sqlite import SQLiteStore
from .tools.baseline import Baseline
from .tools.breaker import Breaker, BreakerOpen
from .tools.classifier import Diagnosis, classify
from .tools.idempotency import idempotency_key
from .tools.progress import report_progress
from .tools.rate_limit import RateLimit
from .tools.read_only import ReadOnly, read_only
from .tools.retry import Retry
from .tools.semaphore import Semaphore
from .tools.shared import shared
from .tools.tool import Tool, tool
from .values import Log, Table

__all__ = [
    "Actor",
    "ActorCrashed",
    "ActorStopped",
    "Backoff",
    "Baseline",
    "Board",
    "Breaker",
    "BreakerOpen",
    "Checkpoint",
    "DataError",
    "DeadLetter",
    "Deadlock",
    "Diagnosis",
    "Done",
    "Event",
    "Failed",
    "Family",
    "GaveUp",
    "Interrupted",
    "Log",
    "MailboxFull",
    "MemoryStore",
    "OutcomeUnknown",
    "Parent",
    "Pipeline",
    "Pool",
    "PostgresStore",
    "RateLimit",
    "ReadOnly",
    "Ref",
    "ReplayDiverged",
    "RestartBudget",
    "Retention",
    "Retry",
    "SQLiteStore",
    "Semaphore",
    "Signal",
    "Store",
    "StoreError",
    "StreamRestarted",
    "Supervisor",
    "System",
    "Table",
    "Tool",
    "Topic",
    "TreeNode",
    "classify",
    "gather",
    "handler",
    "idempotency_key",
    "named_branch",
    "open_system",
    "query",
    "race",
    "read_only",
    "report_progress",
    "shared",
    "tool",
]
