"""What spares the writer of a shard its work for each sample."""
