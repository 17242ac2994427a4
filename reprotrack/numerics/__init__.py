"""Digests and ULP statistics, on the CPU and on CUDA."""
