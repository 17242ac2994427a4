"""What the kept source says about a change. It is parsed, never run."""
