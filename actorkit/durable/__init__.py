"""Actors whose mailboxes, turns and scratchpads are in a store. It is a plug-in to the core."""
