"""A worker under `--limit`."""
