"""Agents that work together: as workers, as members of a team, or in a chain."""
