"""How release 1 knew a job. Its caches hold these texts and digests, so none of them may change."""
