"""The options of supervisors and their children, checked where they are given."""

import re
from collections.abc import Collection
from random import Random
from typing import Any, Literal, get_args

import attrs

Strategy = Literal["one_for_one", "one_for_all", "rest_for_one"]
Restart = Literal["permanent", "transient", "temporary"]
Exhausted = Literal["escalate", "stop"]

RESTARTS = get_args(Restart)
_GENERATED_ENDING = re.compile(r"~\d+$")


def check_choice(option: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise ValueError(f"{option} must be one of {choices}, not {value!r}")


def check_seconds(option: str, value: object, *, zero: bool = False) -> None:
    if not isinstance(value, int | float) or not (value > 0 or (zero and value == 0)):
        least = "0 or more" if zero else "more than 0"
        raise ValueError(f"{option} must be {least} seconds, not {value!r}")


def check_count(option: str, value: object, *, least: int = 1) -> None:
    if not isinstance(value, int) or value < least:
        raise ValueError(f"{option} must be a whole number of at least {least}, not {value!r}")


def check_name(name: object) -> None:
    if not isinstance(name, str) or not name or "/" in name or not name.isprintable():
        raise ValueError(f"a name must be printable text without '/', not {name!r}")
    if _GENERATED_ENDING.search(name):
        raise ValueError(f"choose another name than {name!r}: generated names end like that")


@attrs.frozen
class RestartBudget:
    """Allows `restarts` restarts `within` so many seconds of running; the next crash gives up."""

    restarts: int = 5
    within: float = 30

    def __attrs_post_init__(self) -> None:
        check_count("RestartBudget: restarts", self.restarts, least=0)
        check_seconds("RestartBudget: within", self.within)


@attrs.frozen
class Backoff:
    """Pauses that double from `initial` up to `maximum`, each varied by the share `jitter`."""

    initial: float = 0.1
    maximum: float = 30
    jitter: float = 0.2

    def __attrs_post_init__(self) -> None:
        check_seconds("Backoff: initial", self.initial, zero=True)
        check_seconds("Backoff: maximum", self.maximum, zero=True)
        if not 0 <= self.jitter <= 1:
            raise ValueError(f"Backoff: jitter must be between 0 and 1, not {self.jitter!r}")


def pause_for(backoff: Backoff | None, earlier_pauses: int, random: Random) -> float:
    if backoff is None:
        return 0
    # The exponent is capped so that a long outage cannot overflow a float.
    plain = min(backoff.initial * 2.0 ** min(earlier_pauses, 64), backoff.maximum)
    return min(plain * (1 + random.uniform(-backoff.jitter, backoff.jitter)), backoff.maximum)


@attrs.frozen
class Policy:
    """How a supervisor treats its children. `shutdown` and `startup` are their defaults."""

    strategy: Strategy = "one_for_one"
    budget: RestartBudget = RestartBudget()
    backoff: Backoff | None = Backoff()
    exhausted: Exhausted = "escalate"
    shutdown: float = 5
    startup: float = 30
    together: bool = False
    """The children are alike, so they stop all at once."""

    def __attrs_post_init__(self) -> None:
        check_choice("strategy", self.strategy, get_args(Strategy))
        check_choice("exhausted", self.exhausted, get_args(Exhausted))
        check_seconds("shutdown", self.shutdown, zero=True)
        check_seconds("startup", self.startup)
        if not isinstance(self.budget, RestartBudget):
            raise TypeError(f"budget must be a RestartBudget, not {self.budget!r}")
        if not isinstance(self.backoff, Backoff | None):
            raise TypeError(f"backoff must be a Backoff or None, not {self.backoff!r}")

    def for_branch(
        self, shutdown: float | None = None, startup: float | None = None, **options: Any
    ) -> "Policy":
        """The policy of a supervisor below this one, which inherits only the time limits."""
        return Policy(
            shutdown=self.shutdown if shutdown is None else shutdown,
            startup=self.startup if startup is None else startup,
            **options,
        )
