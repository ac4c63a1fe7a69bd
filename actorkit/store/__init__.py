"""The `Store` interface, the kinds of records, and the SQLite, PostgreSQL and in-memory stores."""

from typing import TYPE_CHECKING

from .bridge import Bridge as Bridge, open_bridge as open_bridge
from .interface import (
    LAST_KEY as LAST_KEY,
    OPENING as OPENING,
    Change as Change,
    Conflict as Conflict,
    Delete as Delete,
    Dismiss as Dismiss,
    Expect as Expect,
    Expire as Expire,
    InboxRequest as InboxRequest,
    Reader as Reader,
    Record as Record,
    Rejected as Rejected,
    Store as Store,
    StoreSession as StoreSession,
)
from .json_records import (
    ABSENT as ABSENT,
    NOT_STORED as NOT_STORED,
    JsonRecord as JsonRecord,
    stored_under as stored_under,
)
from .kinds import delete_one as delete_one, reading as reading
from .locations import store_at as store_at
from .lookups import Lookups as Lookups
from .memory import MemorySession as MemorySession, MemoryStore as MemoryStore
from .pages import (
    Pages as Pages,
    RecordQueue as RecordQueue,
    RecordsByKind as RecordsByKind,
    read_all as read_all,
    take_each as take_each,
)
from .postgres import PostgresStore as PostgresStore, address_of as address_of
from .postgres_names import index_form as index_form
from .postgres_schema import VECTORS as VECTORS
from .requests import retry_request as retry_request, signal_fields as signal_fields
from .retention import DAY as DAY, Retention as Retention
from .sqlite import SQLiteStore as SQLiteStore
from .sqlite_index import IndexConnection as IndexConnection, apply_changes as apply_changes
from .sqlite_to_postgres import migrate as migrate
from .writer import Write as Write, Writer as Writer

if TYPE_CHECKING:  # Importing these is slow, or needs an extra.
    from .postgres_connections import (
        Connection as Connection,
        PostgresConnections as PostgresConnections,
    )
    from .sqlite_session import SQLiteSession as SQLiteSession
