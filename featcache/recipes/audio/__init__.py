"""The `audio` recipe: log-mel filterbanks of sound files and lhotse manifests."""

from featcache.recipes.audio.job import Audio

__all__ = ["Audio"]
