"""Records what a system's actors do, and reads, replays and exports the stored trace.

A trace consists of spans: one for each turn, call, send, wait and event. A run is one message from
outside the actors, with all the spans that it caused.
"""

# To write a trace, `recorder` makes the spans. `span_writer` and `value_writer` mask them, in the
# order that `work_queue` keeps. `batches` stores them, and `flusher` decides when. `history`
# decides when a scratchpad is stored, and `states` stores it.
#
# To read a trace, `reader` queries the store, and `reports` and `export` format the results.
# `search` finds runs, with the help of what `search_index` has written. `replay_runner` and
# `replay_interceptor` run a `Recording` again.

from ..tracing import Tracing
from .checkpoints import fork
from .otel import OpenTelemetry
from .reader import Trace, open_trace
from .recording import Recording
from .replay_runner import Difference, Replay, replay
from .spans import Run, Span

__all__ = [
    "Difference",
    "OpenTelemetry",
    "Recording",
    "Replay",
    "Run",
    "Span",
    "Trace",
    "Tracing",
    "fork",
    "open_trace",
    "replay",
]

# For the other folders of actorkit. These names are not public.
from .errors import error_text as error_text
from .export import (
    TrajectoryExporter as TrajectoryExporter,
    as_log_line as as_log_line,
    span_batches as span_batches,
)
from .keys import key_of_run as key_of_run, key_of_time as key_of_time, range_below as range_below
from .masks import Masks as Masks
from .purge import purge_trace as purge_trace
from .query import RunQuery as RunQuery
from .reader import (
    NotFound as NotFound,
    Source as Source,
    TraceRecords as TraceRecords,
    load_full_values as load_full_values,
)
from .recorder import (
    Recorder as Recorder,
    propagate_context as propagate_context,
    start_recording as start_recording,
)
from .reports import Report as Report
from .snapshots import SnapshotBuilder as SnapshotBuilder
from .spans import (
    CALLS as CALLS,
    SENDS as SENDS,
    UNFINISHED as UNFINISHED,
    SpanFields as SpanFields,
    in_causal_order as in_causal_order,
    later_attempts as later_attempts,
    start_order_key as start_order_key,
)
from .times import parse_time as parse_time
from .transcript import request_report as request_report, transcript_report as transcript_report
from .values import brief as brief, untagged as untagged
