"""Actors whose mailboxes, turns and scratchpads are in a store."""
