"""One run of an agent: its steps, context and recovery."""
