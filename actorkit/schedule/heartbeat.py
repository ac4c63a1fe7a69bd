"""`start_heartbeat` and `Heartbeat`, the public interface to periodic health checks."""

from __future__ import annotations

import urllib.request
from collections.abc import Awaitable, Callable, Sequence
from datetime import datetime
from functools import partial
from typing import Literal, TypeVar
from urllib.error import HTTPError
from urllib.parse import urlsplit

import attrs

from supervisors.utils import check_count, check_seconds

from ..actors import Child, Parent
from ..core import Ref
from ..durable import records_of
from .heartbeat_loop import HeartbeatLoop
from .heartbeat_state import Check, Finding, HeartbeatConfig
from .job import Job
from .job_config import check_as_tool, check_target
from .singleton import locate_child, start_singleton
from .times import QuietHours, check_finite_seconds, utc_datetime

A = TypeVar("A")


@attrs.frozen
class Liveness:
    """The health that a heartbeat reports.

    Attributes:
        state: "healthy" if the critical checks passed in the last beat and the store could be
            written. "unknown" before the first beat, after a stop, and once two beats are overdue.
        last_beat: When the last beat began, or None if there has been no beat.
        findings: The finding of each check whose last run found a problem.
    """

    state: Literal["healthy", "unhealthy", "unknown"]
    last_beat: datetime | None
    findings: tuple[Finding, ...]


async def start_heartbeat(
    parent: Parent,
    checks: Sequence[Check],
    *,
    name: str,
    every: float,
    per_beat: int = 1,
    alert: tuple[Ref[A], Callable[[A, Finding], Awaitable[object]]] | None = None,
    quiet: QuietHours | None = None,
    jobs: Sequence[Job] = (),
    ping: str | None = None,
    stagger: float = 0,
    timeout: float = 30,
) -> Heartbeat:
    """Run checks at regular intervals, log their findings, and alert an actor of urgent findings.

    A finding is logged, and is a `finding` event, when it appears or changes. A check that raises
    or times out produces a finding, which is urgent if the check is critical.

    After an alert, a check must pass before it can alert again. An alert is kept, and is repeated
    at each beat, until its handler has returned. With a store, a heartbeat continues where the last
    heartbeat of the same name stopped.

    Args:
        parent: The system, supervisor or actor that supervises the heartbeat.
        checks: The checks. Every critical check runs on every beat.
        name: The name of the heartbeat under `parent`.
        every: The number of seconds between beats.
        per_beat: How many of the other checks run on each beat. The checks that have waited longest
            are chosen.
        alert: An actor and one of its handlers. An urgent finding interrupts the actor's turn, and
            is sent to the handler with priority 1,000.
        quiet: Hours during which only critical checks alert. Other alerts wait until the end.
        jobs: Each beat takes one slot that one of these jobs has given up, and retries it once. The
            slot becomes an urgent finding if that fails too, if its outcome is unknown, or if a
            server or a breaker has made the job wait.
        ping: A URL that is fetched after each healthy beat, for an uptime service. It is never
            logged.
        stagger: Delays the first beat by up to this many seconds, depending on the path.
        timeout: The time limit, in seconds, for each check and for the ping.

    Returns:
        The running heartbeat.

    Raises:
        TypeError: An argument has the wrong type, a check takes arguments, or the handler does not
            take one `Finding`.
        ValueError: The name is invalid or in use, a number or `ping` is invalid, or two checks have
            the same name.
        ActorStopped: The parent has stopped.

    A start that fails or is cancelled leaves no heartbeat running.
    """
    path, runtime = locate_child(parent, name)
    check_finite_seconds(f"{path}: every", every)
    check_finite_seconds(f"{path}: stagger", stagger, zero=True)
    check_seconds(f"{path}: timeout", timeout)
    check_count(f"{path}: per_beat", per_beat)
    _check_list(f"{path}: checks", checks, Check)
    _check_list(f"{path}: jobs", jobs, Job)
    if not isinstance(quiet, QuietHours | None):
        raise TypeError(f"{path}: write quiet=QuietHours('22:00', '07:00'), not {quiet!r}")
    if alert is not None:
        if not (isinstance(alert, tuple) and len(alert) == 2):
            raise TypeError(f"{path}: write alert=(ref, Agent.handler), not {alert!r}")
        check_target(path, *alert, "Finding")
    if ping is not None and not (isinstance(ping, str) and _is_web_address(ping)):
        # The URL is not quoted, because it may be a secret.
        raise ValueError(f"{path}: ping must be an http or https URL")
    tools = {check.name: check_as_tool(path, check.function, 0, timeout) for check in checks}
    if len(tools) < len(checks):
        raise ValueError(f"{path}: two checks have one name; give them each a `name`")

    config = HeartbeatConfig(
        path,
        tools,
        frozenset(check.name for check in checks if check.critical),
        every,
        per_beat,
        alert,
        quiet,
        tuple(job._receipt_log for job in jobs),
        None if ping is None else check_as_tool(path, partial(_fetch, ping, timeout), 0, timeout),
        stagger,
        timeout,
    )
    loop = HeartbeatLoop(records_of(runtime), config)
    return Heartbeat(await start_singleton(parent, name, loop.run), loop)


def _check_list(option: str, given: Sequence[Check | Job], cls: type) -> None:
    if not (isinstance(given, list | tuple) and all(isinstance(one, cls) for one in given)):
        raise TypeError(f"{option} takes a list of {cls.__name__}, not {given!r}")


def _fetch(url: str, timeout: float) -> None:
    """Replace each error, because its text may contain the URL, which is often a secret."""
    try:
        urllib.request.urlopen(url, timeout=timeout).close()
    except HTTPError as error:
        error.close()
        raise ConnectionError(error.code) from None
    except Exception as error:
        raise ConnectionError(type(error).__name__) from None


def _is_web_address(url: str) -> bool:
    parts = urlsplit(url)
    return parts.scheme in ("http", "https") and bool(parts.hostname) and url.split() == [url]


class Heartbeat:
    """A handle to a supervised task that runs checks. `start_heartbeat` returns it."""

    def __init__(self, child: Child, loop: HeartbeatLoop) -> None:
        self._child, self._loop = child, loop

    def __repr__(self) -> str:
        return f"<Heartbeat {self.path}>"

    @property
    def path(self) -> str:
        """The heartbeat's path in the supervision tree."""
        return self._child.path

    def liveness(self) -> Liveness:
        """Return the health according to the last beat. This does not run any check.

        Returns:
            The state, the time of the last beat, and the current findings. The state is "unknown"
            until every critical check has run.
        """
        state = self._loop.state
        findings = tuple(Finding(**fields) for fields in state.findings.values())
        last_beat = None if state.last_beat is None else utc_datetime(state.last_beat)
        is_recent = (state.last_beat or 0) <= self._loop.records.now() <= state.stale_at
        if not (self._loop.is_running and is_recent):
            return Liveness("unknown", last_beat, findings)
        return Liveness("healthy" if state.healthy else "unhealthy", last_beat, findings)

    async def stop(self) -> None:
        """Stop the heartbeat permanently.

        If the call is cancelled, the heartbeat still stops.
        """
        await self._child.stop()
