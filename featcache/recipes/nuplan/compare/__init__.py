"""Native features beside those of the builders that they stand for, on the user's own logs and maps."""
