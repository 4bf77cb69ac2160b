"""The models whose embeddings the first release got wrong. Only their configs are read, and no weights."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

import featcache as fc
from featcache.recipes.embed.loaded import full_length, has_channels_last, library, load_part
from featcache.recipes.embed.published import Published, loading, read_published

if TYPE_CHECKING:
    from featcache.recipes.embed.job import Embed


def faults_with(job: Embed, *, has_text: bool) -> list[str] | None:
    """Its faults with this model and these settings, each to follow "the first release". None if files are missing."""
    try:
        published = read_published(job)
        return _faults(job, published, has_text=has_text) or (None if published.is_partial else [])
    except fc.UsageError:
        return None


def _faults(job: Embed, published: Published, *, has_text: bool) -> list[str]:
    has_layers = set(published.modules) - {"Transformer", "Pooling", "Normalize"}
    was_refused = job.pooling == "auto" and "Pooling" in published.modules and (has_layers or not published.pooling)
    if was_refused or published.modules.get("Transformer"):  # so the cache has no sample of it
        return []
    config = load_part(job, library.AutoConfig)
    faults = [*_image_faults(job, config), *_sentence_faults(job, config, published)]
    if has_text and job.max_length and job.max_length < (full_length(config) or 0):
        faults.append(f"padded lines to {job.max_length} tokens, and not to the {full_length(config)} that it needs")
    return faults


def _image_faults(job: Embed, config: Any) -> Iterator[str]:
    if config.model_type == "vit_mae" and config.mask_ratio:
        yield f"let it mask {config.mask_ratio:.0%} of each image's patches at random"
    elif config.model_type == "vit_mae" and job.pooling == "none":
        yield "let it shuffle each image's patches"
    if config.model_type == "timm_wrapper" and job.pooling in ("mean", "none"):
        with loading(job), torch.device("meta"):
            model = library.AutoModel.from_config(config)
        if has_channels_last(model):
            yield "took the rows of its feature map for channels"


def _sentence_faults(job: Embed, config: Any, published: Published) -> Iterator[str]:
    if published.prompt:
        yield f"left out its default prompt {published.prompt!r}"
    if published.lower_case and not _lowers_case(load_part(job, library.AutoTokenizer)):
        yield "ignored its do_lower_case"
    if published.max_length and not job.max_length and published.max_length_file != "sentence_bert_config.json":
        tokenizer_limit = load_part(job, library.AutoTokenizer).model_max_length
        if published.max_length < min(tokenizer_limit, getattr(config, "max_position_embeddings", None) or 1 << 20):
            yield f"ignored its max_seq_length of {published.max_length}"
    if job.pooling != "auto":
        return
    width = published.width or getattr(config, "projection_dim", None)
    if published.truncate_dim and (width is None or published.truncate_dim < width):
        yield f"ignored its truncate_dim of {published.truncate_dim}"
    if published.further:
        yield f"ignored that it is published with {', '.join(published.further)}"


def _lowers_case(tokenizer: Any) -> bool:
    if not tokenizer.is_fast:
        return bool(getattr(tokenizer, "do_lower_case", False))
    normalizer = tokenizer.backend_tokenizer.normalizer
    return normalizer is not None and normalizer.normalize_str("AÉ").islower()
