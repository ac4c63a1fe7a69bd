from __future__ import annotations

import copy
import inspect
from collections.abc import Awaitable, Callable
from typing import Any, ParamSpec, Self, TypeVar

import attrs

from supervisors.utils import check_count, check_name, check_seconds

from ...base import DataError, Deadlock, NotRecorded, OutcomeUnknown, ReplayDiverged, StoreError
from ...core import current_runtime, noted
from ...journal import current_journal
from ...tools import Render, Retry, Tool, classify
from .habits import Remedy
from .learner import Learner, learner_of

P = ParamSpec("P")
R = TypeVar("R")

_NOT_THE_TOOLS = (DataError, Deadlock, NotRecorded, OutcomeUnknown, ReplayDiverged, StoreError)


class Adaptive(Tool[P, R]):
    """A tool that learns from its recurring failures. Each option allows one remedy, and bounds it.

    `alternatives` are tried in order when a tool fails, and may be reordered. The timeout may grow
    to `timeout`, and a call may be retried up to `attempts` in all. `validate`, which raises to
    refuse the arguments, may be called first. So may `approval`, which says whether to go on;
    True stands for an agent's approvals. What it learns is kept under `name`, or the tool's.
    """

    def __init__(
        self,
        tool: Tool[P, R],
        *alternatives: Tool[P, R],
        name: str | None = None,
        timeout: float | None = None,
        attempts: int | None = None,
        validate: Callable[P, object] | None = None,
        approval: Callable[P, Awaitable[bool]] | bool = False,
    ) -> None:
        tools = (tool, *alternatives)
        if not all(type(each) is Tool for each in tools):
            raise TypeError(f"Adaptive takes functions that are marked @tool, not {tools!r}")
        vars(self).update(vars(tool))
        self._tools: dict[str, Tool[..., Any]] = {each.__name__: each for each in tools}
        if len(self._tools) < len(tools):
            raise ValueError("Adaptive knows its alternatives by their names, so those must differ")
        self._name = tool.__name__ if name is None else name
        if name is not None:
            check_name(name)
        if timeout is not None:
            check_seconds("Adaptive: timeout", timeout)
        if attempts is not None:
            check_count("Adaptive: attempts", attempts, least=2)
        if not (validate is None or callable(validate)):
            raise TypeError(f"Adaptive: validate is a function of the arguments, not {validate!r}")
        if not (isinstance(approval, bool) or callable(approval)):
            raise TypeError(f"Adaptive: approval is True or a function, not {approval!r}")
        self._longest, self._attempts = timeout or 0, attempts or 0
        self._validate, self._approve = validate, approval
        self._wants_approval = self._has_learnt_to_ask if approval is True else None

    def options(self, **options: Any) -> Self:
        """The same, with these options replaced in each alternative."""
        twin = copy.copy(self)
        twin._tools = {name: each.options(**options) for name, each in self._tools.items()}
        return twin

    def __get__(self, owner: object, cls: type | None = None) -> Any:
        bound: Any = super().__get__(owner, cls)  # type: ignore[arg-type]
        if bound is not self:
            bound._tools = {
                name: it.__get__(owner, type(owner)) for name, it in self._tools.items()
            }
        return bound

    async def _invoke(self, args: Any, kwargs: Any, render: Render | None = None) -> Any:
        runtime = current_runtime.get()
        learner = None if runtime is None or runtime.closed else learner_of(runtime, self._name)
        changes = await self._changes(learner)
        era, remedies = learner.era if learner else 0, {remedy for remedy, _, _ in changes}
        try:
            await self._screen(remedies, args, kwargs)
        except Exception:
            if learner is not None and _is_news("a refusal"):
                await learner.observe(era, None, (), [], is_refused=True)
            raise
        leaders = [to for _, _, to in reversed(changes) if to in self._tools]
        order = list(dict.fromkeys([*leaders, *self._tools]))
        for name in order:
            error: Exception | None = None
            try:
                result = await self._adapted(name, changes)._invoke(args, kwargs, render)
            except _NOT_THE_TOOLS:
                raise
            except Exception as failure:
                error = failure
            if learner is not None and _is_news(name):
                pattern = None if error is None else await learner.count(name, error)
                if name == order[0]:
                    await learner.observe(era, pattern, self._allowed(name, render), order[1:])
            if error is None:
                return result
            tool, kind = self._tools[name], classify(error).kind
            may_have_acted = kind == "timeout" and (tool._writes or tool._on_unknown == "fail")
            if name == order[-1] or kind == "invalid_input" or may_have_acted:
                raise error

    async def _screen(self, remedies: set[str], args: Any, kwargs: Any) -> None:
        validate = self._validate if "validate" in remedies else None
        if validate is not None and inspect.isawaitable(checking := validate(*args, **kwargs)):
            await checking
        approve = self._approve if "approve" in remedies else None
        if callable(approve) and not await approve(*args, **kwargs):
            raise PermissionError(f"the call of {self.__name__} was not approved")

    async def _changes(self, learner: Learner | None) -> list[list[str]]:
        """A turn that runs again, or is replayed, must make the same calls."""
        changes = (await learner.habits()).changes if learner else []
        return noted(f"habits of {self._name}", [[it.remedy, it.kind, it.to] for it in changes])

    async def _has_learnt_to_ask(self) -> bool:
        runtime = current_runtime.get()
        changes = await self._changes(None if runtime is None else learner_of(runtime, self._name))
        return any(remedy == "approve" for remedy, _, _ in changes)

    def _adapted(self, name: str, changes: list[list[str]]) -> Tool[..., Any]:
        """By today's bounds, which may be tighter than those that it learnt under."""
        tool = self._tools[name]
        if any(remedy == "timeout" for remedy, _, _ in changes) and self._longest > tool._timeout:
            tool = tool.options(timeout=self._longest)
        kinds: Any = [kind for remedy, kind, _ in changes if remedy == "retry"]
        if kinds and self._may_retry(tool):
            own = tool._retry or Retry(on=())
            retry = attrs.evolve(own, on=(*own.on, *kinds), attempts=self._attempts)
            tool = tool.options(retry=retry)
        return tool

    def _may_retry(self, tool: Tool[..., Any]) -> bool:
        """A tool has one count of attempts, and its own must not be cut."""
        return self._attempts >= (2 if tool._retry is None else tool._retry.attempts)

    def _allowed(self, name: str, render: Render | None) -> list[Remedy]:
        is_by_an_agent = render is not None
        bounds: dict[Remedy, object] = {
            "timeout": self._tools[name]._timeout < self._longest,
            "retry": self._may_retry(self._tools[name]),
            "reorder": len(self._tools) > 1,
            "validate": self._validate,
            "approve": callable(self._approve) or (self._approve and is_by_an_agent),
        }
        return [remedy for remedy, is_allowed in bounds.items() if is_allowed]


def _is_news(what: str) -> bool:
    journal = current_journal()
    return journal is None or not journal.did_before(f"learning of {what}")
