"""The record of recent restarts that a restart budget is checked against."""

from collections import deque

from .policy import RestartBudget


class RestartHistory:
    """The restarts of a child or a group, timed by a clock that runs only while it is running."""

    def __init__(self, budget: RestartBudget) -> None:
        self._budget = budget
        self._restarts: deque[tuple[float, BaseException | None]] = deque()
        self._uptime = 0.0
        self._downtime = 0.0
        self._up_since: float | None = None
        self._down_since: float | None = None

    def __len__(self) -> int:
        return len(self._restarts)

    def went_down(self, at: float) -> None:
        if self._up_since is not None:
            at = max(at, self._up_since)
            self._uptime += at - self._up_since
        self._up_since, self._down_since = None, at

    def came_up(self, at: float) -> None:
        self._downtime = self.downtime(at)
        self._up_since, self._down_since = at, None

    def downtime(self, now: float) -> float:
        return self._downtime + (0 if self._down_since is None else now - self._down_since)

    def try_restart(self, crash: BaseException | None) -> bool:
        """Record one restart and return True, or return False if the budget is exhausted."""
        while self._restarts and self._uptime - self._restarts[0][0] > self._budget.within:
            self._restarts.popleft()
        if len(self._restarts) >= self._budget.restarts:
            return False
        self._restarts.append((self._uptime, crash))
        return True

    def crashes(self) -> list[BaseException]:
        return [crash for _, crash in self._restarts if crash is not None]
