"""Agents that work for, or beside, other agents."""
