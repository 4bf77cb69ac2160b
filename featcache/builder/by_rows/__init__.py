"""Builds whose inputs are rows, and `fc.cache`, which is one."""
