"""The crowd of agents.py in LangGraph: its usual graph of a model node and a `ToolNode`.

The model is a bare function, and there is no checkpointer, both of which favour it.
"""

import asyncio
import os

os.environ["LANGSMITH_TRACING"] = "false"

from langchain_core.messages import AIMessage, HumanMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

from agents import MODEL_SECONDS, lookup


def langgraph(system, steps: int):
    async def model(state):
        await asyncio.sleep(MODEL_SECONDS)
        step = len(state["messages"]) // 2 + 1
        call = {"name": "lookup", "args": {"key": f"key-{step}"}, "id": f"call-{step}"}
        return {
            "messages": [AIMessage("Done.") if step == steps else AIMessage("", tool_calls=[call])]
        }

    async def route(state):
        return tools_condition(state)  # A plain function would be sent to a thread.

    builder = StateGraph(MessagesState).add_node(model).add_node("tools", ToolNode([lookup]))
    builder.add_edge(START, "model").add_conditional_edges("model", route).add_edge(
        "tools", "model"
    )
    graph = builder.compile()

    async def run() -> int:
        state = await graph.ainvoke({"messages": [HumanMessage("Begin.")]})
        assert state["messages"][-2].content == f"the value of key-{steps - 1}"
        return len(state["messages"]) // 2

    return run
