"""The checkpoints of block drafters: their configs, tensors and published names."""
