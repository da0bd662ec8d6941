"""Plain PyTorch: the portable backend, and the reference for each native kernel."""
