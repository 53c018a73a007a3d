"""A request and its reply as values: events, markers, tool calls and history. No I/O."""
