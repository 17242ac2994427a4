"""The Python API. `reprotrack` re-exports it: `recording` for the observed process, `reading` for analysis."""
