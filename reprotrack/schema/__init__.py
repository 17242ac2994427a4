"""The run folder: its types, and how they are written and read. See docs/record-format.md.

The types and the writers run in the observed process, and need only the standard library and xxhash. The readers
(record, trace, definitions, segments, unseal) also use numpy, msgspec, psutil and safetensors.
"""
