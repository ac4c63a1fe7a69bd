"""One run of an agent: its steps, its tool calls, its context and its recovery from failures."""
