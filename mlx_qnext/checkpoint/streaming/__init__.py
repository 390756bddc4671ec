"""Routed experts that are read from disk as they are needed."""
