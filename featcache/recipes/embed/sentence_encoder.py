"""Models that need sentence-transformers itself: those with further layers, or with other poolings or options."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

import featcache as fc
from featcache.recipes.embed import loaded
from featcache.recipes.embed.published import Published, loading

if TYPE_CHECKING:
    from PIL.Image import Image

    from featcache.recipes.embed.job import Embed

_OTHERWISE = "For the transformer's own output, add --set pooling=mean."


class SentenceEncoder:
    def __init__(self, job: Embed, published: Published) -> None:
        _check(job, published)
        from sentence_transformers import SentenceTransformer

        if "Transformer" in published.modules:  # sentence-transformers would not tell of weights that are missing
            loaded.token_limit(job, loaded.load_model(job, published.modules["Transformer"]).model.config)
        name, dtype = os.path.expanduser(job.model), getattr(torch, job.dtype)
        with loading(job):
            model = SentenceTransformer(
                name,
                revision=job.revision,
                device="cpu",
                trust_remote_code=False,
                local_files_only=os.path.isdir(name),
                truncate_dim=published.truncate_dim,  # version 5.1 does not read it from the model
                model_kwargs={"dtype": dtype},
            )
        if job.max_length:
            model.max_seq_length = job.max_length
        if job.normalize is False and type(model[-1]).__name__ == "Normalize":
            del model[-1]
        self.job = job
        self.model = loaded.on_device(job, model.to(dtype))
        self.modalities = getattr(model, "modalities", ["text"])
        self.takes_text = "text" in self.modalities
        self.takes_images = "image" in self.modalities

    def texts(self, lines: list[str]) -> list[torch.Tensor]:
        # A model of several modalities would open a bare line that looks like an image's or a sound's address.
        takes_only_text = set(self.modalities) <= {"text", "message"}
        return self._encode(lines if takes_only_text else [{"text": line} for line in lines])

    def images(self, images: list[Image]) -> list[torch.Tensor]:
        return self._encode(images)

    def _encode(self, items: Sequence[object]) -> list[torch.Tensor]:
        rows = self.model.encode(items, batch_size=len(items), convert_to_tensor=True, show_progress_bar=False)
        return loaded.to_store(self.job, list(rows))


def _check(job: Embed, published: Published) -> None:
    if published.kind != Published.kind:
        raise fc.UsageError(f"{job.model} is a {published.kind}, which gives no dense embedding. {_OTHERWISE}")
    if published.own_code:
        raise fc.UsageError(f"{job.model} runs code of its own ({published.own_code[0]}). {_OTHERWISE}")
    if importlib.util.find_spec("sentence_transformers") is None:
        raise fc.UsageError(
            f"{job.model} is published with {', '.join(published.further)}, which needs sentence-transformers. In "
            f'featcache\'s folder, run: pip install ".[embed]". {_OTHERWISE}'
        )
