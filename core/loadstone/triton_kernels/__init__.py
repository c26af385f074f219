"""Triton kernels for the canonical packing, which the backends of GPUs share."""
