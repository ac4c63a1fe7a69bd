from collections import deque

from .policy import RestartBudget


class History:
    """The restarts of a child or a group, on a clock that runs only while it is up."""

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

    def charge(self, crash: BaseException | None) -> bool:
        """Pay for one restart, if the budget allows it."""
        while self._restarts and self._uptime - self._restarts[0][0] > self._budget.within:
            self._restarts.popleft()
        if len(self._restarts) >= self._budget.restarts:
            return False
        self._restarts.append((self._uptime, crash))
        return True

    def crashes(self) -> list[BaseException]:
        return [crash for _, crash in self._restarts if crash is not None]
