"""Judging two records: alignment, first divergence and suspects."""
