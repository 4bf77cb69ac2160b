"""What a map-style dataset holds: its rows, their order and names, and the files that it reads."""
