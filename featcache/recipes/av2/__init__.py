"""The `av2` recipe: Argoverse 2 motion forecasting."""

from featcache.recipes.av2.job import Av2

__all__ = ["Av2"]
