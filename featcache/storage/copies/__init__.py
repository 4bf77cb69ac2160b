"""What a `cache_dir` holds: copies of pieces of remote files, and of whole ones."""
