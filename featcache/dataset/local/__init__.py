"""Reading chunks from a local disk, or from a mount."""
