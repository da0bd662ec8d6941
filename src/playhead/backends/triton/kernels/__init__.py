"""The Triton kernels.

Arguments in capitals are a model's shapes, fixed when a kernel is compiled. None is a count: those
are read from buffers, or marked `do_not_specialize`. Arithmetic is in float32 but for products.
"""
