"""`Adaptive`, a tool that applies the remedies which its `Learner` has chosen."""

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
from .learner import Learner, learner_of
from .remedies import Remedy

P = ParamSpec("P")
R = TypeVar("R")

# These errors come from actorkit and not from the tool, so no remedy or alternative can help.
_FRAMEWORK_ERRORS = (DataError, Deadlock, NotRecorded, OutcomeUnknown, ReplayDiverged, StoreError)


class Adaptive(Tool[P, R]):
    """A tool that learns from its recurring failures.

    Each option allows one remedy and sets its limit. A remedy is tried when one signature of
    failure has occurred three times in 20 calls, and at that rate over the last 100 calls. One
    remedy is tried at a time, and the remedy with the best record goes first.

    The remedy is kept if, over the next 20 calls, that failure's rate halves and there are fewer
    failures in all. A check must also not refuse many more calls than used to fail. Otherwise, or
    if the failure returns later, the remedy is undone and is not tried again for a day. Each
    decision is an `adaptation` event with its reason.

    Args:
        tool: A function that is marked with `@tool`.
        *alternatives: Tools that are always tried in order when `tool` fails, except after invalid
            input, or after the timeout of a tool with `writes=True` or `on_unknown="fail"`. As a
            remedy, one of them may be moved to the front.
        name: The name under which what is learned is stored. The default is the tool's name.
        timeout: After timeouts, the tool's timeout may be raised to this many seconds.
        attempts: After timeouts, rate limits or failures of the service, a call may be retried up
            to this many attempts in all. This remedy is not used if the tool's own `Retry` has more
            attempts.
        validate: After failures of the kinds "invalid_input" or "logic", this function may be
            called first, with the call's arguments. It raises an error to refuse the call.
        approval: After failures of the kinds "invalid_input", "permission" or "logic", this async
            function may be called first, with the call's arguments. Unless it returns True, the
            call raises `PermissionError`. Pass True to use an agent's approvals instead.

    Raises:
        TypeError: A tool is not marked with `@tool`, or `validate` or `approval` has the wrong
            type.
        ValueError: Two tools have the same name, `attempts` is below 2, or `name` or `timeout` is
            invalid.

    Cancelling a call cancels the tool that is running, and does not count as a failure.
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
        self._tools: dict[str, Tool[..., R]] = {each.__name__: each for each in tools}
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
        self._max_timeout, self._max_attempts = timeout or 0, attempts or 0
        self._validate: Callable[..., object] | None = validate
        self._approve: Callable[..., Awaitable[bool]] | bool = approval
        self._wants_approval = self._needs_approval if approval is True else None

    def options(self, **options: Any) -> Self:
        """Return a copy in which the tool and each alternative have other options.

        Args:
            **options: As for `Tool.options`.

        Returns:
            The new tool, which shares what this tool has learned.
        """
        copied = copy.copy(self)
        copied._tools = {name: each.options(**options) for name, each in self._tools.items()}
        return copied

    def __get__(self, owner: object, cls: type | None = None) -> Any:
        bound: Any = super().__get__(owner, cls)  # type: ignore[arg-type]
        if bound is not self:
            bound._tools = {
                name: it.__get__(owner, type(owner)) for name, it in self._tools.items()
            }
        return bound

    async def _invoke(
        self, args: tuple[object, ...], kwargs: dict[str, object], render: Render | None = None
    ) -> Any:
        runtime = current_runtime.get()
        learner = None if runtime is None or runtime.closed else learner_of(runtime, self._name)
        adaptations = await self._adaptations(learner)
        generation = learner.generation if learner else 0
        try:
            await self._validate_and_approve(adaptations, args, kwargs)
        except Exception:
            if learner is not None and _is_first_time("a refusal"):
                await learner.observe(generation, None, (), [], is_refused=True)
            raise
        promoted = [to for _, _, to in reversed(adaptations) if to in self._tools]
        order = list(dict.fromkeys([*promoted, *self._tools]))
        for name in order:
            error: Exception | None = None
            try:
                result = await self._adapted(name, adaptations)._invoke(args, kwargs, render)
            except _FRAMEWORK_ERRORS:
                raise
            except Exception as failure:
                error = failure
            if learner is not None and _is_first_time(name):
                pattern = None if error is None else await learner.count_failure(name, error)
                if name == order[0]:
                    await learner.observe(
                        generation, pattern, self._allowed_remedies(name, render), order[1:]
                    )
            if error is None:
                return result
            tool, kind = self._tools[name], classify(error).kind
            # After a timeout, a tool that writes may have had its effect, so try no alternative.
            may_have_acted = kind == "timeout" and (tool._writes or tool._on_unknown == "fail")
            if name == order[-1] or kind == "invalid_input" or may_have_acted:
                raise error

    async def _validate_and_approve(
        self, adaptations: list[list[str]], args: tuple[object, ...], kwargs: dict[str, object]
    ) -> None:
        remedies = {remedy for remedy, _, _ in adaptations}
        validate = self._validate if "validate" in remedies else None
        if validate is not None and inspect.isawaitable(checking := validate(*args, **kwargs)):
            await checking
        approve = self._approve if "approve" in remedies else None
        if callable(approve) and not await approve(*args, **kwargs):
            raise PermissionError(f"the call of {self.__name__} was not approved")

    async def _adaptations(self, learner: Learner | None) -> list[list[str]]:
        """Return `[remedy, kind, to]` for each adaptation in use.

        The list is recorded, so that a turn which runs again or is replayed makes the same calls.
        """
        adaptations = (await learner.state()).changes if learner else []
        return noted(f"habits of {self._name}", [[it.remedy, it.kind, it.to] for it in adaptations])

    async def _needs_approval(self) -> bool:
        runtime = current_runtime.get()
        adaptations = await self._adaptations(
            None if runtime is None else learner_of(runtime, self._name)
        )
        return any(remedy == "approve" for remedy, _, _ in adaptations)

    def _adapted(self, name: str, adaptations: list[list[str]]) -> Tool[..., R]:
        """Apply the remedies within the current limits, which may be tighter than at learning."""
        tool = self._tools[name]
        if (
            any(remedy == "timeout" for remedy, _, _ in adaptations)
            and self._max_timeout > tool._timeout
        ):
            tool = tool.options(timeout=self._max_timeout)
        kinds: Any = [kind for remedy, kind, _ in adaptations if remedy == "retry"]
        if kinds and self._may_retry(tool):
            own = tool._retry or Retry(on=())
            retry = attrs.evolve(own, on=(*own.on, *kinds), attempts=self._max_attempts)
            tool = tool.options(retry=retry)
        return tool

    def _may_retry(self, tool: Tool[..., R]) -> bool:
        """A tool has only one `Retry`, and the remedy must not reduce the tool's own attempts."""
        return self._max_attempts >= (2 if tool._retry is None else tool._retry.attempts)

    def _allowed_remedies(self, name: str, render: Render | None) -> list[Remedy]:
        allowed: dict[Remedy, bool] = {
            "timeout": self._tools[name]._timeout < self._max_timeout,
            "retry": self._may_retry(self._tools[name]),
            "reorder": len(self._tools) > 1,
            "validate": bool(self._validate),
            # Only an agent passes `render`, and only an agent has approvals of its own.
            "approve": callable(self._approve) or (self._approve and render is not None),
        }
        return [remedy for remedy, is_allowed in allowed.items() if is_allowed]


def _is_first_time(what: str) -> bool:
    """A durable turn that runs again must not count the same call twice."""
    journal = current_journal()
    return journal is None or not journal.was_done_in_earlier_run(f"learning of {what}")
