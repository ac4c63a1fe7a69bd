"""The options of supervisors and their children. Each is checked when it is created."""

from random import Random
from typing import Any, Literal, get_args

import attrs

from .utils import check_choice, check_count, check_seconds

Strategy = Literal["one_for_one", "one_for_all", "rest_for_one"]
Restart = Literal["permanent", "transient", "temporary"]
Exhausted = Literal["escalate", "stop"]

RESTARTS = get_args(Restart)


@attrs.frozen
class RestartBudget:
    """How often a supervisor restarts a child before it gives up.

    Args:
        restarts: The number of restarts allowed in the window. The next crash gives up.
        within: The length of the window in seconds. Only time spent running counts.

    Raises:
        ValueError: `restarts` is negative, or `within` is not positive.
    """

    restarts: int = 5
    within: float = 30

    def __attrs_post_init__(self) -> None:
        check_count("RestartBudget: restarts", self.restarts, least=0)
        check_seconds("RestartBudget: within", self.within)


@attrs.frozen
class Backoff:
    """A series of waits, each twice as long as the one before.

    Args:
        initial: The first wait, in seconds.
        maximum: The longest wait, in seconds.
        jitter: Each wait is changed at random by up to this fraction of its length.

    Raises:
        ValueError: A time is negative, or `jitter` is not between 0 and 1.
    """

    initial: float = 0.1
    maximum: float = 30
    jitter: float = 0.2

    def __attrs_post_init__(self) -> None:
        check_seconds("Backoff: initial", self.initial, zero=True)
        check_seconds("Backoff: maximum", self.maximum, zero=True)
        if not 0 <= self.jitter <= 1:
            raise ValueError(f"Backoff: jitter must be between 0 and 1, not {self.jitter!r}")


def backoff_seconds(backoff: Backoff | None, earlier_pauses: int, random: Random) -> float:
    if backoff is None:
        return 0
    # The exponent is capped so that a long outage cannot overflow a float.
    plain = min(backoff.initial * 2.0 ** min(earlier_pauses, 64), backoff.maximum)
    return min(plain * (1 + random.uniform(-backoff.jitter, backoff.jitter)), backoff.maximum)


@attrs.frozen
class Policy:
    """How a supervisor treats its children. `shutdown` and `startup` are defaults for them."""

    strategy: Strategy = "one_for_one"
    budget: RestartBudget = RestartBudget()
    backoff: Backoff | None = Backoff()
    exhausted: Exhausted = "escalate"
    shutdown: float = 5
    startup: float = 30
    together: bool = False
    """Whether the children stop all at once, as the identical workers of a pool do."""

    def __attrs_post_init__(self) -> None:
        check_choice("strategy", self.strategy, get_args(Strategy))
        check_choice("exhausted", self.exhausted, get_args(Exhausted))
        check_seconds("shutdown", self.shutdown, zero=True)
        check_seconds("startup", self.startup)
        if not isinstance(self.budget, RestartBudget):
            raise TypeError(f"budget must be a RestartBudget, not {self.budget!r}")
        if not isinstance(self.backoff, Backoff | None):
            raise TypeError(f"backoff must be a Backoff or None, not {self.backoff!r}")

    def for_subtree(
        self, shutdown: float | None = None, startup: float | None = None, **options: Any
    ) -> "Policy":
        """Return the policy of a supervisor below this one. Only the time limits are inherited."""
        return Policy(
            shutdown=self.shutdown if shutdown is None else shutdown,
            startup=self.startup if startup is None else startup,
            **options,
        )
