"""What every other folder needs: the errors, the stored names and the event loop."""

from . import (
    anyio_internals as anyio_internals,
    asyncio_internals as asyncio_internals,
    trio_internals as trio_internals,
)
from .errors import (
    ActorCrashed as ActorCrashed,
    ActorStopped as ActorStopped,
    DataError as DataError,
    Deadlock as Deadlock,
    Interrupted as Interrupted,
    NotRecorded as NotRecorded,
    OutcomeUnknown as OutcomeUnknown,
    ReplayDiverged as ReplayDiverged,
    StoreError as StoreError,
    StreamRestarted as StreamRestarted,
    linked_errors as linked_errors,
)
from .event_loop import (
    Future as Future,
    Loop as Loop,
    NativeTask as NativeTask,
    current_loop as current_loop,
)
from .exit import Exit as Exit
from .extras import needs_extra as needs_extra
from .simulator import Simulator as Simulator
from .slices import (
    Sliced as Sliced,
    SliceMeter as SliceMeter,
    let_others_run as let_others_run,
    run_at_once as run_at_once,
    run_in_slices as run_in_slices,
    run_one_slice as run_one_slice,
)
from .stored_names import (
    explicit_name as explicit_name,
    stored_as as stored_as,
    stored_class_name as stored_class_name,
    stored_error_name as stored_error_name,
)
