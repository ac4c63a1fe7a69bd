"""Copies values, slices long work, and provides `Log` and `Table`. It does not depend on actors."""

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
    NotSmall as NotSmall,
    Versioned as Versioned,
    is_copied as is_copied,
    isolate as isolate,
    isolate_if_small as isolate_if_small,
    small_snapshot_function as small_snapshot_function,
    snapshot as snapshot,
    snapshot_if_small as snapshot_if_small,
    too_deep_to_copy as too_deep_to_copy,
)
from .log import Log as Log
from .pauses import (
    CONVERSION_COST as CONVERSION_COST,
    can_pause as can_pause,
    count_atoms as count_atoms,
    count_work as count_work,
    in_slices as in_slices,
    paced as paced,
    with_pauses as with_pauses,
)
from .records import (
    field_names as field_names,
    is_model as is_model,
    is_record as is_record,
    slots_of as slots_of,
)
from .table import Table as Table
from .versions import ABSENT as ABSENT, Version as Version
