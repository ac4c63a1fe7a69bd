"""Work that nobody watches: jobs on a schedule, heartbeats and leases."""

from .heartbeat import Heartbeat, Liveness, start_heartbeat
from .job import Job, start_job
from .lease import Lease, LeaseLost, hold_lease
from .receipt import Firing, Receipt
from .routine import Check, Finding
from .times import Cron, Every, QuietHours

__all__ = [
    "Check",
    "Cron",
    "Every",
    "Finding",
    "Firing",
    "Heartbeat",
    "Job",
    "Lease",
    "LeaseLost",
    "Liveness",
    "QuietHours",
    "Receipt",
    "hold_lease",
    "start_heartbeat",
    "start_job",
]
