"""Judging two records: alignment, first divergence, verdict and suspects.

`compare.py` is the way in. `steps.py` turns a trace's steps into arrays, `align.py` pairs the sites of two runs,
`divergence.py` finds the first pair that differs, and `verdict.py` decides what may be said of it.
"""
