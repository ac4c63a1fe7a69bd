"""Unattended work: jobs that run on a schedule, heartbeats that run checks, and leases."""

from .heartbeat import Heartbeat, Liveness, start_heartbeat
from .heartbeat_state import Check, Finding
from .job import Job, start_job
from .lease import Lease, LeaseLost, hold_lease
from .receipts import Firing, Receipt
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
