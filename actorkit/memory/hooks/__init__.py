"""The hooks that an agent lists in its `memory`. Each adds a message before a run's prompt."""
