"""Turns module calls, backward passes and optimizer steps into a trace."""
