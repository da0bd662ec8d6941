"""The native kernels of `csrc/`."""
