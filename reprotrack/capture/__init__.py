"""What runs in, or starts, the observed process. It only writes a run folder."""
