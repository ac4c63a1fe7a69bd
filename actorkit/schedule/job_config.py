"""The validated options of a job, and the argument checks that jobs share with heartbeats."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable
from typing import Literal

import attrs

from supervisors.utils import check_choice, check_seconds

from ..core import Method, Ref, declaration_of
from ..tools import Retry, Tool, tool
from .times import Cron, Every, check_finite_seconds, stable_fraction, utc_datetime

Missed = Literal["latest", "all", "skip"]
Overlap = Literal["skip", "queue", "replace"]


@attrs.frozen
class JobConfig:
    path: str
    schedules: tuple[Cron | Every, ...]
    ref: Ref[object]
    method: Callable[..., Awaitable[object]]
    verify: Callable[..., Awaitable[object]] | None
    preflight: tuple[Callable[..., Awaitable[object]], ...]
    retry: Retry | None
    missed: Missed
    overlap: Overlap
    grace: float
    stagger: float
    jitter: float

    def __attrs_post_init__(self) -> None:
        path = self.path
        if not self.schedules or not all(isinstance(one, Cron | Every) for one in self.schedules):
            raise TypeError(f"{path}: a schedule is Cron(...), Every(...) or a list of them")
        check_target(path, self.ref, self.method, "Firing")
        if not isinstance(self.retry, Retry | None):
            raise TypeError(f"{path}: write retry=Retry(on=...), not {self.retry!r}")
        check_choice(f"{path}: missed", self.missed, ("latest", "all", "skip"))
        check_choice(f"{path}: overlap", self.overlap, ("skip", "queue", "replace"))
        check_seconds(f"{path}: grace", self.grace)
        check_finite_seconds(f"{path}: stagger", self.stagger, zero=True)
        check_finite_seconds(f"{path}: jitter", self.jitter, zero=True)

    def slot_after(self, time: float) -> float | None:
        """Return the next time of any of the schedules. Times that coincide are one slot."""
        moments = (schedule.after(utc_datetime(time)) for schedule in self.schedules)
        return min((moment.timestamp() for moment in moments if moment), default=None)

    def delay_of(self, slot: float) -> float:
        path = self.path
        return self.stagger * stable_fraction(path) + self.jitter * stable_fraction(path, slot)


def check_target(path: str, ref: object, method: Method, argument: str) -> None:
    if not isinstance(ref, Ref):
        raise TypeError(f"{path}: give the actor's ref, not {ref!r}")
    if (handler := declaration_of(method)) is None or handler.kind != "handler":
        raise TypeError(f"{path}: name a @handler through its class, as in Poster.post")
    if (inbox := ref._runtime.inboxes.get(ref.path)) is not None and method not in inbox.handlers:
        raise inbox.misuse(method)
    try:
        inspect.signature(handler.function).bind(None, None)
    except TypeError:
        raise TypeError(f"{path}: {handler.name} must take one argument, the {argument}") from None
    if list(inspect.signature(handler.function).parameters.values())[1].annotation in (str, "str"):
        advice = "write a handler that takes it, and asks the agent"
        raise TypeError(f"{path}: {handler.name} takes text, and would get a {argument}: {advice}")


def check_as_tool(
    path: str, function: Callable[..., object], arguments: int, timeout: float
) -> Tool[..., object]:
    """Wrap a check in a tool, so that it has a timeout and a plain function runs in a thread."""
    if not callable(function):
        raise TypeError(f"{path}: a check is a function, not {function!r}")
    check: Tool[..., object] = function if isinstance(function, Tool) else tool(function)
    try:
        inspect.signature(function).bind(*[None] * arguments)
    except TypeError:
        takes = "one argument, the Firing" if arguments else "no argument"
        raise TypeError(f"{path}: {check.__name__} must take {takes}") from None
    return check.options(timeout=min(check._timeout, timeout))
