"""Serves an agent, a team or a family of them to front ends, over the AG-UI protocol.

It needs the `ag-ui` extra.
"""

from ..extras import needs_extra

with needs_extra("ag-ui", "actorkit.integrations.ag_ui"):
    from .app import Caller, ag_ui_app

__all__ = ["Caller", "ag_ui_app"]
