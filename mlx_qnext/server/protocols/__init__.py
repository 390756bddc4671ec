"""One translator for each API, between its requests and events and those of the engine."""
