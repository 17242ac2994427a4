"""Ranks the facts that differ by the evidence in the traces and in the kept source."""
