"""The CUDA kernels, and what compiles and launches them."""
