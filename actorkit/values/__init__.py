"""Copies values, and provides the containers `Log` and `Table`. It does not depend on actors."""

from .added_fields import (
    ADDED_FIELD as ADDED_FIELD,
    LABEL_FIELD as LABEL_FIELD,
    defaults_of_added_fields as defaults_of_added_fields,
    label_fields as label_fields,
)
from .address import Address as Address
from .blob import Blob as Blob
from .copying import (
    ATOMS as ATOMS,
    SHARED_TYPES as SHARED_TYPES,
    Copies as Copies,
    CopyFunction as CopyFunction,
    DeepCopier as DeepCopier,
    Immutable as Immutable,
    Versioned as Versioned,
    is_copied as is_copied,
    isolate as isolate,
    snapshot as snapshot,
    snapshot_function as snapshot_function,
    too_deep_to_copy as too_deep_to_copy,
)
from .log import Log as Log
from .records import (
    field_names as field_names,
    is_model as is_model,
    is_record as is_record,
    slots_of as slots_of,
)
from .table import Table as Table
from .versions import ABSENT as ABSENT, Version as Version
