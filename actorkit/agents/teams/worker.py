"""Makes an agent or a team into a tool of another agent."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Sequence
from typing import Literal

import anyio
import attrs

from supervisors.lowlevel import name_of
from supervisors.utils import check_choice

from ...actors import check_factory
from ...base import stored_as
from ...codec import plain_function
from ...core import summary
from ...tools import tool
from ..attachments import Attachment
from ..base_agent import BaseAgent
from ..budget import Budget
from ..errors import ToolError
from ..ledger import usage_of
from ..messages import Delta, transcript_of
from ..result import Ending, StopReason
from ..run_state import PendingCall
from ..tooling.actions import Action, Toolset, builtin_action, check_tool_name
from ..usage import Usage
from .members import Factory, member_of, run_member, temporary_member, temporary_name, turn_loop_of


@stored_as("_Report")
@attrs.frozen
class _WorkerReport:
    text: str
    stop_reason: StopReason | Literal["failed"]
    usage: Usage
    steps: int
    seconds: float


class Worker(Toolset):
    """An agent or a team that serves as a tool of another agent, or as a member of a `Team`.

    Each call of the tool spawns a new child, which is stopped when it has answered.

    A worker without a model uses its parent's model, and the worker of a durable agent is durable.
    A worker's failure becomes the call's error result. Interrupting the parent interrupts the
    worker. For a hierarchy, give a worker its own workers, or make it a `Team`.

    An agent that has workers and answers with text also gets the tool `forward_answer`, which ends
    the run with a worker's answer, word for word.

    Args:
        factory: An agent class or a team class, or a function that returns an instance.
        name: The name of the tool or member. The default is the class's name in lower case.
        description: What the worker does. The default is the class's docstring.
        sees: "task" shows the worker only its task. "all" also shows the caller's conversation as
            text, and the attachments of the caller's prompt.

    Raises:
        ValueError: Providers would not accept the name, or `sees` is invalid.
    """

    def __init__(
        self,
        factory: Factory,
        *,
        name: str | None = None,
        description: str | None = None,
        sees: Literal["task", "all"] = "task",
    ) -> None:
        self.name = name_of(factory).lower() if name is None else name
        check_tool_name(self.name)
        check_factory(self.name, factory)
        check_choice(f"{self.name}: sees", sees, ("task", "all"))
        source = plain_function(factory)
        docstring = (
            "" if getattr(source, "__module__", "").startswith("actorkit.") else source.__doc__
        )
        self.description = inspect.cleandoc(docstring or "") if description is None else description
        self._factory, self._sees = factory, sees

    def _actions(self, agent: BaseAgent) -> Iterable[Action]:
        text = f"Give a task to a worker. {self.description}".strip()
        yield builtin_action(self._call, "worker", name=self.name, description=text)
        last = [each for each in agent.tools if isinstance(each, Worker)][-1]
        if last is self and agent._actorkit_output is str:
            yield builtin_action(_forward_answer, "local")

    async def _call(self, call: PendingCall, task: str) -> str:
        run, agent = call.run, call.run.agent
        answers = run.worker_answers.setdefault(self.name, {})
        answers[call.tool_call.id] = None
        if run.turn_loop is None:
            raise ToolError("Not run: only a spawned agent can have workers.")
        if not isinstance(call.share, Budget):
            raise ToolError(f"Not run: too little of the budget is left ({call.share}).")
        if self._sees == "all":
            transcript = transcript_of(run.context.shown[:-1])
            task = f"The conversation so far:\n{transcript}\n\nYour task: {task}"
        task = call.decisions.decide("task", task)
        name, share = temporary_name(agent, self._factory, self.name), call.share
        attachments = run.attachments if self._sees == "all" else ()

        @stored_as("delegate")
        async def delegate(worker: str, task: str) -> _WorkerReport:
            return await self._delegate(call, name, task, share, attachments)

        delegate.__name__ = self.name
        # As a tool call, the report is recorded, so a turn that runs again spawns no second worker.
        report = await tool(delegate)(self.name, task)
        run.meter.add(report.usage, report.steps)
        run.report_budget()
        call.seconds = report.seconds
        if report.stop_reason == "failed":
            raise ToolError(report.text)
        answers[call.tool_call.id] = Ending(report.text, reason=report.stop_reason)
        if report.stop_reason == "answered":
            return report.text
        return f"[It stopped early: {report.stop_reason}.]\n{report.text}"

    async def _delegate(
        self,
        call: PendingCall,
        name: str | None,
        task: str,
        share: Budget,
        attachments: Sequence[Attachment],
    ) -> _WorkerReport:
        async with temporary_member(call.run.agent, self._factory, name, prefix=self.name) as ref:
            call.is_waiting = True
            turn_loop, began = turn_loop_of(ref), anyio.current_time()
            member = member_of(ref)
            try:
                result = await run_member(ref, task, share, attachments)
            except anyio.get_cancelled_exc_class():
                call.is_awaiting_approval = member._actorkit_has_cancelled_approval
                raise
            except Exception as error:
                usage, seconds = usage_of(turn_loop), anyio.current_time() - began
                # The path differs for each call, which would hide that the same failure is
                # repeating.
                text = summary(error).replace(ref.path, self.name)
                return _WorkerReport(text, "failed", usage, usage.requests, seconds)
        return _WorkerReport(
            result.text, result.stop_reason, result.usage, result.steps, result.seconds
        )


async def _forward_answer(call: PendingCall, worker: str) -> str:
    """End your turn with a worker's latest answer, word for word."""
    run = call.run
    if not (answers := run.worker_answers.get(worker)):
        raise ToolError(f"{worker!r:.100} has not answered in this run.")
    # The answers to one reply's calls arrive in any order, so use the order of the calls.
    order = [each.id for message in run.context.shown for each in message.calls]
    latest = answers[max(answers, key=lambda id: order.index(id) if id in order else -1)]
    if latest is None:
        raise ToolError(f"The latest task of {worker} failed, so there is no answer to forward.")
    run.end_with(latest)
    await run.send_delta(Delta(latest.text))
    return "Forwarded."
