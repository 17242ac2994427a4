"""The run folder: its types, and how they are written and read. See docs/record-format.md."""
