"""Turning results into text, JSON and pages."""
