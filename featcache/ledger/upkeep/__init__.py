"""The commands that look after a cache: `info`, `verify` and `clean`."""
