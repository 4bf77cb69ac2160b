"""The `nuplan-cache` recipe, which converts a cache that the devkit wrote."""
