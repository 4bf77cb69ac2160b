"""`fc.copy`: any view as a new cache, with nothing computed."""
