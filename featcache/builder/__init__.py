"""From a job and its inputs to shards, receipts and a manifest."""
