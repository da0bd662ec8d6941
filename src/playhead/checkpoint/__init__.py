"""Models on disk and on the hub: their files, configs and tensors."""
