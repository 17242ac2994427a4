"""Turns what the watchers saw, and what is loaded, into facts."""
