"""Copying values, and the containers `Log` and `Table`. This folder knows nothing of actors."""

from .address import Address
from .copying import (
    ATOMS,
    Copier,
    Immutable,
    Versioned,
    field_names,
    is_copied,
    is_model,
    is_record,
    isolate,
    slots_of,
    snapshot,
)
from .flat_records import Flat, flattener, unflatten
from .log import Log
from .table import Table
from .versions import Changes, Entry, Version

__all__ = [
    "ATOMS",
    "Address",
    "Changes",
    "Copier",
    "Entry",
    "Flat",
    "Immutable",
    "Log",
    "Table",
    "Version",
    "Versioned",
    "field_names",
    "flattener",
    "is_copied",
    "is_model",
    "is_record",
    "isolate",
    "slots_of",
    "snapshot",
    "unflatten",
]
