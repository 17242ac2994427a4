"""Proving a cause by rerunning."""
