"""What runs inside the trials of `verify`. probe.py is the way in, and docs/verify.md has the method."""
