"""What a training run meets when its cache is not in memory: a cold disk, a slow mount or a bucket."""
