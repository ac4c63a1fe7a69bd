"""What a system's actors did: its stored trace, replays, forks and exports."""

from ..tracing import Tracing
from .forking import fork
from .otel import OpenTelemetry
from .reader import Trace, open_trace
from .recording import Recording
from .replaying import Difference, Replay, replay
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
from .exporting import as_log_line as as_log_line, batches_of as batches_of
from .layout import key_of_run as key_of_run, key_of_time as key_of_time
from .live import LiveState as LiveState
from .masks import Masks as Masks
from .purging import purge_trace as purge_trace
from .reader import NotFound as NotFound, Source as Source, TraceRecords as TraceRecords
from .recorder import Recorder as Recorder, start_recording as start_recording
from .recording import fill_in as fill_in
from .reports import Report as Report
from .spans import CALLS as CALLS, SENDS as SENDS, UNFINISHED as UNFINISHED, Fields as Fields
from .timeline import beginning as beginning, in_order as in_order
from .trajectories import Trajectories as Trajectories
from .values import brief as brief, untagged as untagged
