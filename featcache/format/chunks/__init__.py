"""A value as a chunk: flattened into arrays, packed as a record, compressed, and placed in a checksummed file."""
