"""Elastic builds: nodes that come and go share out the work through hints in storage."""
