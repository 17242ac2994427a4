"""Suites of jobs, compared with blessed baselines."""
