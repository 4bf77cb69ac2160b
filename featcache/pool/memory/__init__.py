"""Keeping the workers inside the memory cap."""
