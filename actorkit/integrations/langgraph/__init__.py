"""Keeps LangGraph's checkpoints in a system's store, and resumes a graph in a durable turn.

It needs the `langgraph` extra.
"""

from ..extras import needs_extra

with needs_extra("langgraph", "actorkit.integrations.langgraph"):
    from .runs import run_graph
    from .saver import ActorkitSaver

__all__ = ["ActorkitSaver", "run_graph"]
