"""What goes into an agent's `memory`."""
