"""The workloads of durable.py in LangGraph and DBOS, with tracing and telemetry off."""

import asyncio
import os
import sqlite3
from contextlib import closing
from pathlib import Path
from time import perf_counter
from typing import Annotated, TypedDict

os.environ["LANGSMITH_TRACING"] = "false"

from dbos import DBOS
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import END, START, StateGraph

from durable import kilobyte


def _extend(conversation: list[str], writes: list[list[str]]) -> list[str]:
    return conversation + [text for write in writes for text in write]


class Replaced(TypedDict):
    steps: int
    texts: list[str]


class Appended(TypedDict):
    """LangGraph at its best: a plain list channel stores the whole history at each step."""

    steps: int
    texts: Annotated[list[str], DeltaChannel(_extend, snapshot_frequency=1000)]


async def langgraph(path: Path, agents: int, steps: int, history: bool) -> float:
    async def step(state):
        return {"steps": state["steps"] + 1, "texts": [kilobyte()]}

    async def more(state):
        return "step" if state["steps"] < steps else END

    builder = StateGraph(Appended if history else Replaced).add_node(step).add_edge(START, "step")
    builder.add_conditional_edges("step", more)
    async with AsyncSqliteSaver.from_conn_string(str(path)) as saver:
        await saver.setup()
        assert await saver.conn.execute_fetchall("PRAGMA synchronous") == [(2,)]  # FULL.
        graph = builder.compile(checkpointer=saver)

        async def drive(agent: int) -> None:
            config = {"configurable": {"thread_id": f"{agent}"}, "recursion_limit": steps + 10}
            state = await graph.ainvoke({"steps": 0}, config, durability="sync")
            assert (state["steps"], len(state["texts"])) == (steps, steps if history else 1)

        began = perf_counter()
        await asyncio.gather(*map(drive, range(agents)))
        return perf_counter() - began


@DBOS.step()
def _step() -> str:
    return kilobyte()


@DBOS.workflow()
def _agent(steps: int) -> int:
    return len([_step() for _ in range(steps)])


async def dbos(path: Path, agents: int, steps: int, history: bool) -> float:
    """It keeps every step's result, so `history` changes nothing."""
    return await asyncio.to_thread(_run_dbos, path, agents, steps)


def _run_dbos(path: Path, agents: int, steps: int) -> float:
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("PRAGMA journal_mode = WAL")
        # DBOS leaves it at SQLite's default, which must be FULL.
        assert connection.execute("PRAGMA synchronous").fetchall() == [(2,)]
    config = {"name": "steps", "system_database_url": f"sqlite:///{path}"}
    DBOS(config=config | {"enable_otlp": False, "log_level": "ERROR"})
    DBOS.launch()
    try:
        began = perf_counter()
        handles = [DBOS.start_workflow(_agent, steps) for _ in range(agents)]
        assert [handle.get_result() for handle in handles] == [steps] * agents
        return perf_counter() - began
    finally:
        DBOS.destroy()
