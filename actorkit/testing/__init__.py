"""Find cancellation and deadlock bugs by running a scenario under many schedules.

`explore` runs a scenario many times in virtual time, and gives each run a new `Simulation`. The
scenario uses that to allow faults and to replace tools with fakes. `Probe` is for ordinary async
tests, and waits for a system's events and messages.
"""

from .exploration import explore
from .fakes import flaky, hangs, slow
from .probe import Probe
from .results import Exploration, ScheduleFailure, UnnoticedErrorWarning
from .simulation import InjectedCrash, Simulation

__all__ = [
    "Exploration",
    "InjectedCrash",
    "Probe",
    "ScheduleFailure",
    "Simulation",
    "UnnoticedErrorWarning",
    "explore",
    "flaky",
    "hangs",
    "slow",
]
