"""One model on several machines. Rank 0 runs the engine, and every rank runs a share of a pass."""
