"""`python -m benchmarks` measures what recording costs. docs/performance.md has the figures and the method."""
