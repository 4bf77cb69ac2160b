"""Workers that die or hang: noticing it, whose fault it was, and what is saved of their work."""
