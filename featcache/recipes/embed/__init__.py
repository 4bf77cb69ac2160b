"""The `embed` recipe: embeddings from a frozen Hugging Face model. Importing this loads no torch."""

from featcache.recipes.embed.job import Embed

__all__ = ["Embed"]
