"""What needs torch's own tensors and settings: digests on the CPU and on CUDA, and its private names."""
