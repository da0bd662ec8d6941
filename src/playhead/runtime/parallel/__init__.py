"""Tensor parallelism. Rank 0 runs the engine, and the others repeat what it does to its program."""
