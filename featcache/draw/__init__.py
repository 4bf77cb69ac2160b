"""Pictures of samples, for `featcache show --png`. Its modules need matplotlib."""
