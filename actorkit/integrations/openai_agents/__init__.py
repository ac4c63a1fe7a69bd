"""Runs an agent of the OpenAI Agents SDK durably, with a recorded step for each call.

It needs the `openai-agents` extra.
"""

from ..extras import needs_extra

with needs_extra("openai-agents", "actorkit.integrations.openai_agents"):
    from .agent import durable_agent

__all__ = ["durable_agent"]
