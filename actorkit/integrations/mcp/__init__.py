"""Serves agents, and chosen handlers of actors, as the tools of an MCP server.

It needs the `mcp` extra.
"""

from ..extras import needs_extra

with needs_extra("mcp", "actorkit.integrations.mcp"):
    from .expose import Expose, Target
    from .server import mcp_server

__all__ = ["Expose", "Target", "mcp_server"]
