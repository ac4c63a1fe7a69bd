"""A web page that shows what a system's actors did, and are doing."""

from .app import dashboard

__all__ = ["dashboard"]
