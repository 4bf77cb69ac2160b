"""Whether a cache's samples are still what the job would give, and what a build does if they are not."""
