"""`with_tags`: reading a table of labels, and serving its columns as tags."""
