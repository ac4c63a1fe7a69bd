"""`run_graph`, which makes a graph safe in a turn that runs again.

`run_graph` makes two steps. The first records how far the thread had come before this input. The
second runs the graph and records its output. If the second step is cut off, it runs again and
compares the thread with the first step's record, to find out which parts of the input are left.
"""

from __future__ import annotations

import asyncio
import dataclasses
import re
from typing import Any, TypeAlias, TypedDict, TypeVar
from uuid import UUID

import anyio
import ormsgpack
from anyio.lowlevel import current_token
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    BaseCheckpointSaver,
    get_checkpoint_id,
)
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.pregel import Pregel
from langgraph.runtime import get_runtime
from langgraph.types import Command, StateSnapshot

from ... import branches_named_by, idempotency_key, in_durable_turn, step
from .saver import serialize, thread_of

ContextT = TypeVar("ContextT")
InputT = TypeVar("InputT")

_Graph: TypeAlias = "Pregel[Any, Any, Any, Any]"

_RUN_FIELD = "actorkit_run"
"""The field of a checkpoint's metadata that says which call of `run_graph` made it."""
_COMMAND_TASK = str(UUID(int=0))
"""LangGraph stores the `update` and `goto` of a `Command` as writes of this task."""
_INTERRUPT_ID = re.compile("[0-9a-f]{32}")


class _Progress(TypedDict):
    """How far a thread has come. A change shows which parts of an input the thread has taken."""

    checkpoint: str | None
    run: str | None
    command_writes: int
    interrupts: dict[str, list[bool]]
    """For each open interrupt, whether its task has failed, in each graph that shows it."""


async def run_graph(
    graph: Pregel[Any, ContextT, InputT, Any],  # type: ignore[type-var]
    input: InputT | Command[Any] | None,
    config: RunnableConfig,
    *,
    context: ContextT | None = None,
) -> Any:
    """Run a graph as `graph.ainvoke` does, so that a durable turn gives it the input only once.

    Outside a durable turn, the graph simply runs. LangGraph's durability is always "sync", which
    stores each step before the next step begins. A turn may call `run_graph` several times. What a
    resumed turn does depends on when the turn was cut off:

    - If the thread had not taken the input, the call passes the input.
    - If the graph was running or had just finished, it continues from the latest checkpoint. Only
      unfinished nodes run, from their first line.
    - If the call had returned, it returns the recorded output and does not touch the thread.

    After a kill, an answer goes only to the interrupt that it was meant for, and the `update` of a
    `Command` is applied once.

    Args:
        graph: A graph that was compiled with a checkpointer, such as `ActorkitSaver`.
        input: The graph's input, a `Command`, or None to continue the thread.
        config: LangGraph's config, with a `thread_id`. Nothing else may run on that thread. To go
            back in a thread, fork it with `aupdate_state` in a `step` first.
        context: LangGraph's context for this run.

    Returns:
        The graph's final output, which has the key `__interrupt__` if a node waits for an answer.
            In a durable turn, the output has passed through the checkpointer's serializer. It is
            recorded, and it appears in the trace.

    Raises:
        ValueError: The checkpointer or the thread id is missing, the config has a `checkpoint_id`,
            a durable turn uses an `InMemorySaver`, the graph has `interrupt_before` or
            `interrupt_after`, or a subgraph has `checkpointer=True`.
        RuntimeError: The system runs on trio. Or the turn runs again, and something else has
            changed the thread meanwhile.
        TypeError: In a durable turn, the serializer cannot convert the output.
        DataError: In a durable turn, the output needs pickle.
        Exception: Whatever the graph raises.

    A cancelled call waits until its nodes have stopped. The thread keeps the finished nodes' work.

    **Tool calls in nodes.** Each execution of a node has its own records. That includes parallel
    nodes, each round of a loop, each `Send`, the nodes of subgraphs, and the tasks of the
    functional API. With a plain `graph.ainvoke`, a later node could take the records of a node that
    was skipped. Within one node, equal calls get their records in order. If a node makes equal
    calls at once and their results must not be swapped, put each call in a `named_branch`. In a
    tool that a `ToolNode` calls, the id of the tool call is a good name.

    **Breakpoints and subgraphs.** A resumed graph would run past `interrupt_before` and
    `interrupt_after`, so use `interrupt()`. After a kill, LangGraph may skip the input of a
    subgraph with `checkpointer=True`. A subgraph with `checkpointer=False` fails in LangGraph 1.3
    when the durability is "sync". So compile subgraphs without that argument.

    Only the subgraphs that `graph.get_subgraphs()` finds are checked. A graph that is called inside
    a tool is not found, for example. In such a graph, call `interrupt()` at most once in each node,
    or a kill may give one answer to two questions.
    """
    saver, thread_id = _checked_saver(graph), thread_of(config)
    if get_checkpoint_id(config):
        raise ValueError(
            "run_graph starts from the latest checkpoint: fork the thread with aupdate_state first,"
            " and leave checkpoint_id out of the config"
        )
    if not in_durable_turn():
        return await _invoke(graph, input, config, context)
    if isinstance(saver, InMemorySaver):
        raise ValueError(
            "after a kill, an InMemorySaver is empty, and the graph would repeat all its calls:"
            " compile it with checkpointer=ActorkitSaver(system)"
        )

    async def begin() -> tuple[str, _Progress]:
        return idempotency_key(), await _progress_of(graph, saver, thread_id)

    # This step is stored before the graph can write, so each run of the turn gets the same values.
    run_id, at_start = await step("langgraph.begin", thread_id, begin)

    async def run() -> tuple[str, Any]:
        now = await _progress_of(graph, saver, thread_id)
        if now["run"] == run_id:
            remaining = None  # The thread has taken the input, so it only continues.
        elif now["checkpoint"] == at_start["checkpoint"]:
            remaining = _not_yet_taken(input, at_start, now)
        else:
            raise RuntimeError(
                f"this turn cannot resume its graph, because the thread {thread_id!r:.100} has"
                " been changed by another run. Send a new message instead"
            )
        tagged = config.copy()
        tagged["metadata"] = {**config.get("metadata", {}), _RUN_FIELD: run_id}
        # A resumed graph skips its finished nodes. No other node may take their records.
        with branches_named_by(_id_of_running_node):
            output = await _invoke(graph, remaining, tagged, context)
        format, data = serialize(saver.serde, output)
        # The trace can mask a secret field only if it sees the fields.
        return format, _unpacked(data) if format == "msgpack" else data

    format, parts = await step("langgraph.run", (thread_id, run_id), run)
    return saver.serde.loads_typed((format, _packed(parts) if format == "msgpack" else parts))


def _unpacked(data: bytes) -> object:
    """msgpack has no tuples, so a tuple can stand for an extension type and its content."""
    return ormsgpack.unpackb(
        data, ext_hook=lambda code, it: (code, _unpacked(it)), option=ormsgpack.OPT_NON_STR_KEYS
    )


def _packed(parts: object) -> bytes:
    def with_extensions(part: object) -> object:
        match part:
            case tuple([int(code), content]):
                return ormsgpack.Ext(code, _packed(content))
            case list():
                return list(map(with_extensions, part))
            case dict():
                return {key: with_extensions(value) for key, value in part.items()}
        return part

    return ormsgpack.packb(with_extensions(parts), option=ormsgpack.OPT_NON_STR_KEYS)


def _id_of_running_node() -> str | None:
    """A task's id follows from its checkpoint's id, so a resumed graph gives it the same id."""
    try:
        execution = get_runtime().execution_info
    except (RuntimeError, AttributeError):  # There is no config, or it is not a graph's.
        return None
    return None if execution is None else execution.task_id


def _checked_saver(graph: _Graph) -> BaseCheckpointSaver[Any]:
    if not isinstance(saver := getattr(graph, "checkpointer", None), BaseCheckpointSaver):
        raise ValueError("run_graph needs graph.compile(checkpointer=ActorkitSaver(system))")
    for each in (graph, *(subgraph for _, subgraph in graph.get_subgraphs(recurse=True))):
        if not isinstance(each, Pregel):
            continue
        if each.checkpointer is True:
            raise ValueError(
                "a resumed subgraph with checkpointer=True may skip its input and return its"
                " previous output: compile it without a checkpointer"
            )
        # LangGraph resumes after a kill exactly as it continues past such a breakpoint.
        if each.interrupt_before_nodes or each.interrupt_after_nodes:
            raise ValueError(
                "a resumed graph would run past its interrupt_before or interrupt_after: call"
                " interrupt() in a node instead"
            )
    return saver


async def _progress_of(graph: _Graph, saver: BaseCheckpointSaver[Any], thread_id: str) -> _Progress:
    config: RunnableConfig = {"configurable": {"thread_id": thread_id}}
    if (latest := await saver.aget_tuple(config)) is None:
        return _Progress(checkpoint=None, run=None, command_writes=0, interrupts={})
    writes, run = latest.pending_writes or [], latest.metadata.get(_RUN_FIELD)
    interrupts: dict[str, list[bool]] = {}
    # A subgraph stores an answer before its parent does, so the subgraphs are read too.
    states = [await graph.aget_state(config, subgraphs=True)] if writes else []
    while states:
        for task in states.pop().tasks:
            for interrupt in task.interrupts:
                interrupts.setdefault(interrupt.id, []).append(task.error is not None)
            if isinstance(task.state, StateSnapshot):
                states.append(task.state)
    return _Progress(
        checkpoint=latest.checkpoint["id"],
        run=run if isinstance(run, str) else None,
        command_writes=sum(it[0] == _COMMAND_TASK and it[1] not in WRITES_IDX_MAP for it in writes),
        interrupts=interrupts,
    )


def _not_yet_taken(input: object, at_start: _Progress, now: _Progress) -> object:
    """Return the input for a thread that has no new checkpoint, but may have new writes."""
    if not isinstance(input, Command):
        return input
    command, resume = input, input.resume
    is_by_id = isinstance(resume, dict) and all(_INTERRUPT_ID.fullmatch(str(it)) for it in resume)
    if resume is not None and not is_by_id and len(at_start["interrupts"]) == 1:
        # LangGraph stores an answer that has no id, and would give it to the next question too.
        resume, is_by_id = dict.fromkeys(at_start["interrupts"], resume), True
    if now == at_start:
        return dataclasses.replace(command, resume=resume)
    if is_by_id and isinstance(resume, dict):
        before, after = at_start["interrupts"], now["interrupts"]
        resume = {id: it for id, it in resume.items() if before.get(id) == after.get(id)} or None
    if now["command_writes"] > at_start["command_writes"]:
        command = dataclasses.replace(command, update=None, goto=())
    command = dataclasses.replace(command, resume=resume)
    return None if command == Command() else command


async def _invoke(graph: _Graph, input: object, config: RunnableConfig, context: object) -> object:
    """Run the graph in a task of its own, which is cancelled exactly once.

    actorkit cancels a turn with a cancel scope, which interrupts every `await`. That would also
    interrupt LangGraph's clean-up, and leave parallel nodes running after the turn has ended.
    """
    if not isinstance(current_token().native_token, asyncio.AbstractEventLoop):
        raise RuntimeError("LangGraph's async methods need asyncio, and this system runs on trio")
    task = asyncio.create_task(graph.ainvoke(input, config, context=context, durability="sync"))
    try:
        await asyncio.wait([task])
    except asyncio.CancelledError:
        task.cancel()
        with anyio.CancelScope(shield=True):
            await asyncio.gather(task, return_exceptions=True)
        raise
    return task.result()
