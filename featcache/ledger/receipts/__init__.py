"""Many receipts at once: as columns, in a summary, and only those that one node needs."""
