"""How a shard's arrays are written, also for many small samples at once, and the calls of Arrow that a build makes."""
