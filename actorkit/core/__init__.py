"""Actors, their turns and their wait graph. Users import these names from `actorkit`."""
