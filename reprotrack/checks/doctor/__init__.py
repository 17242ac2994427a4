"""Checks devices, CUDA libraries, packages and import order."""
