"""The start-up check of each Triton kernel against the `torch` backend's op."""
