"""The parts of `collate`: single values as arrays and tensors, and the items of `fc.cache`."""
