"""From a computed sample to a durable shard, also across the death of its worker."""
