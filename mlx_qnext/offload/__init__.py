"""Routed experts and n-gram tables that stay on disk, with bounded caches of what is in use."""
