"""A job: what users write, how it is loaded, and what its results depend on."""
