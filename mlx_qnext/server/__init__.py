"""HTTP: translates requests to engine calls, and loads and unloads the served models."""
