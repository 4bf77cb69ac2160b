"""What runs in a worker process: listing inputs, computing samples and committing them."""
