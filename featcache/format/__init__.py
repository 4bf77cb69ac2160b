"""What the files of a cache hold, byte by byte. docs/format.md is the specification."""
