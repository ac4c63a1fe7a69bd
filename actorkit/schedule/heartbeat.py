from __future__ import annotations

import urllib.request
from collections.abc import Awaitable, Callable, Sequence
from datetime import datetime
from functools import partial
from typing import Any, Literal, TypeVar
from urllib.error import HTTPError
from urllib.parse import urlsplit

import attrs

from supervisors.utils import check_count, check_seconds

from ..actors import Child, Parent
from ..core import Ref, runtime_of
from ..durable import records_of
from .beating import Beats
from .job import Job, path_under
from .plan import as_check, check_target
from .routine import Check, Finding, Routine
from .singleton import start_alone
from .times import QuietHours, check_span, moment_of

A = TypeVar("A")


@attrs.frozen
class Liveness:
    """`unknown` before the first beat, after a stop, and once two beats are overdue."""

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
    """On each beat run the critical checks, and the `per_beat` others that ran longest ago.

    An urgent finding interrupts the actor of `alert`, and is told to its handler; the rest are
    logged. Each beat also moves on one failure of `jobs`, and, if healthy, fetches the URL `ping`.
    """
    path, branch = path_under(parent, name)
    check_span(f"{path}: every", every)
    check_span(f"{path}: stagger", stagger, zero=True)
    check_seconds(f"{path}: timeout", timeout)
    check_count(f"{path}: per_beat", per_beat)
    _check_types(path, checks=(checks, Check), jobs=(jobs, Job))
    if not isinstance(quiet, QuietHours | None):
        raise TypeError(f"{path}: write quiet=QuietHours('22:00', '07:00'), not {quiet!r}")
    if alert is not None:
        if not (isinstance(alert, tuple) and len(alert) == 2):
            raise TypeError(f"{path}: write alert=(ref, Agent.handler), not {alert!r}")
        check_target(path, *alert, "Finding")
    if ping is not None and not (isinstance(ping, str) and _is_web_address(ping)):
        raise ValueError(f"{path}: ping must be an http or https URL")  # It may be a secret.
    tools = {check.name: as_check(path, check.function, 0, timeout) for check in checks}
    if len(tools) < len(checks):
        raise ValueError(f"{path}: two checks have one name; give them each a `name`")

    routine = Routine(
        path,
        tools,
        frozenset(check.name for check in checks if check.critical),
        every,
        per_beat,
        alert,
        quiet,
        tuple(job._receipt_log for job in jobs),
        None if ping is None else as_check(path, partial(_fetch, ping, timeout), 0, timeout),
        stagger,
        timeout,
    )
    beats = Beats(records_of(runtime_of(branch)), routine)
    return Heartbeat(await start_alone(parent, name, beats.run), beats)


def _check_types(path: str, **lists: tuple[Any, type]) -> None:
    for option, (given, cls) in lists.items():
        if not (isinstance(given, list | tuple) and all(isinstance(one, cls) for one in given)):
            raise TypeError(f"{path}: {option} takes a list of {cls.__name__}, not {given!r}")


def _fetch(url: str, timeout: float) -> None:
    """An error's own text may hold the URL, which is often a secret."""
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
    """A supervised task that runs checks. `start_heartbeat` makes one."""

    def __init__(self, child: Child, beats: Beats) -> None:
        self._child, self._beats = child, beats

    def __repr__(self) -> str:
        return f"<Heartbeat {self.path}>"

    @property
    def path(self) -> str:
        return self._child.path

    def liveness(self) -> Liveness:
        """Healthy if every critical check passed in the last beat, and that is recent."""
        memory, findings = self._beats.memory, self._beats.findings()
        last_beat = None if memory.last_beat is None else moment_of(memory.last_beat)
        is_recent = (memory.last_beat or 0) <= self._beats.records.now() <= memory.stale_at
        if not (self._beats.is_running and is_recent):
            return Liveness("unknown", last_beat, findings)
        return Liveness("healthy" if memory.healthy else "unhealthy", last_beat, findings)

    async def stop(self) -> None:
        await self._child.stop()
