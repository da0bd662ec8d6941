"""What the `torch` and `triton` backends share: a device, and how things are laid out on it."""
