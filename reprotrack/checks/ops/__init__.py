"""Runs operations on several frameworks, and judges each result against a higher-precision reference."""
