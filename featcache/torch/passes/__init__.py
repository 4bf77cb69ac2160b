"""Passes over a sampler: which epoch each one is, how far it has come, and what the library that runs it does to it."""
