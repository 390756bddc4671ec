"""HTTP: translates requests to engine calls, and nothing else."""
