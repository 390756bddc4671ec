"""The checkpoints of block drafters: their tensors, how they are built, and their names."""
