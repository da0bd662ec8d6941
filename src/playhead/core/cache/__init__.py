"""The KV cache and recurrent states: who holds which block, and of which prefix. Integers only."""
