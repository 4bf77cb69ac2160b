"""What a cache's receipts say is done, and the commands that act on that. It imports no job and no process."""
