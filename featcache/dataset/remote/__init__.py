"""Reading a cache that lies in an object store or on a slow mount."""
