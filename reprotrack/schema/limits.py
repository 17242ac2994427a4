"""What a reader refuses. Records come from other people, so no size in one is trusted."""

JSON_BYTES = 64 << 20
JSON_NESTING = 64
CHUNK_BYTES = 64 << 20
DEFINITION_BYTES = 256 << 20  # of one trace, decompressed
SEGMENT_BYTES = 2 << 30
KEPT_FILE_BYTES = 64 << 20
SITES = 1_000_000  # of one trace
BLOCK_SITES = 1 << 16  # digests in one row
DIMENSIONS = 64
TRACES = 16_384
