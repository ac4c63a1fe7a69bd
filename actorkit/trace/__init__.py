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
