"""The `l5kit` recipe: Lyft Level 5 prediction."""

from featcache.recipes.l5kit.job import L5kit

__all__ = ["L5kit"]
