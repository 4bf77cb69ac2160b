from featcache.recipes._reading import files_below, filesystem, read  # noqa: F401

_filesystem = filesystem
