"""Worker processes: starting them, feeding them, and keeping them inside the memory cap."""
