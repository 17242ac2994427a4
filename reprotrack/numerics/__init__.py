"""Digests and ULP statistics on the CPU. The CUDA kernels must give the same results as these."""
