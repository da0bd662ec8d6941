"""Triton kernels and the vendor's matmul, recorded as one device graph for each bucket."""
