"""Find cancellation and deadlock bugs by running a scenario under many schedules."""

from .exploration import Exploration, ScheduleFailure, explore
from .fakes import flaky, hangs, slow
from .probe import Probe
from .simulation import InjectedCrash, Simulation

__all__ = [
    "Exploration",
    "InjectedCrash",
    "Probe",
    "ScheduleFailure",
    "Simulation",
    "explore",
    "flaky",
    "hangs",
    "slow",
]
