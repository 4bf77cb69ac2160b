"""What a worker does in place of a whole build: stop at a quota, probe, or only list."""
