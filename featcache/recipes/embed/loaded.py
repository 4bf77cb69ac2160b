"""Loading a model with transformers, and the steps that both encoders share."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import transformers

import featcache as fc
from featcache.recipes.embed.published import loading

if TYPE_CHECKING:
    from featcache.recipes.embed.job import Embed

library: Any = transformers


class LoadedModel(NamedTuple):
    model: Any
    has_pooler: bool  # a trained one, if it has any


def load_part(job: Embed, loader: Any, **options: object) -> Any:
    """The model, or its config, tokenizer or image processor."""
    with loading(job):
        name = os.path.expanduser(job.model)
        return loader.from_pretrained(name, revision=job.revision, trust_remote_code=False, **options)


def load_model(job: Embed, folder: str = "") -> LoadedModel:
    library.logging.set_verbosity_error()  # every worker would print the same report
    library.logging.disable_progress_bar()
    config = load_part(job, library.AutoConfig, subfolder=folder)
    # Of a model like T5, sentence-transformers publishes the encoder alone.
    is_t5 = config.is_encoder_decoder and type(config) in library.MODEL_FOR_TEXT_ENCODING_MAPPING
    loader = library.AutoModelForTextEncoding if is_t5 else library.AutoModel
    model, report = load_part(job, loader, subfolder=folder, dtype=getattr(torch, job.dtype), output_loading_info=True)
    # transformers fills the weights that a checkpoint lacks with random numbers, other ones in each worker.
    missing = sorted(name for name in report["missing_keys"] if not name.endswith("num_batches_tracked"))
    if needed := [name for name in missing if "pooler" not in name]:
        raise fc.UsageError(f"{job.model} lacks {len(needed)} weights, such as {needed[0]}. Choose another model.")
    return LoadedModel(model, has_pooler=not missing)


def has_channels_last(model: Any) -> bool:
    """Whether its feature map is (batch, rows, columns, width), as that of timm's Swin is."""
    return str(getattr(getattr(model, "timm_model", None), "output_fmt", "")).endswith("NHWC")


def token_limit(job: Embed, config: Any, tokenizer_limit: int = 1 << 20) -> int:
    """The most tokens that the model takes. Refuses a max_length beyond that."""
    limit = min(tokenizer_limit, getattr(config.get_text_config(), "max_position_embeddings", None) or 1 << 20)
    if job.max_length and job.max_length > limit:
        raise fc.UsageError(f"max_length is {job.max_length}, but {job.model} takes {limit} tokens at most. Lower it.")
    return limit


def full_length(config: Any) -> int | None:
    """The tokens to which a model needs every line padded. SigLIP reads its last position, padding or not."""
    return config.get_text_config().max_position_embeddings if config.model_type in ("siglip", "siglip2") else None


def device_of(job: Embed) -> str:
    worker, gpus = int(os.environ.get("FEATCACHE_WORKER", 0)), torch.cuda.device_count()
    return job.device or (f"cuda:{worker % gpus}" if gpus else "cpu")


def on_device(job: Embed, model: Any) -> Any:
    try:
        return model.eval().to(device_of(job))
    except (RuntimeError, AssertionError) as error:  # torch built without CUDA asserts
        raise fc.UsageError(
            f"{job.model} cannot run on the device {device_of(job)}: {str(error).splitlines()[0]}. "
            "Give fewer --workers if its memory is full, or another device, as in --set device=cpu."
        ) from None


def unit_length(row: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.normalize(row.float(), dim=-1)


def to_store(job: Embed, rows: list[torch.Tensor]) -> list[torch.Tensor]:
    rows = [unit_length(row) if job.normalize else row for row in rows]
    rows = [row.to("cpu", getattr(torch, job.dtype), copy=True) for row in rows]
    if not all(row.isfinite().all() for row in rows):
        fix = "Check its weights." if job.dtype == "float32" else "Try --set dtype=float32."
        raise fc.Error(f"{job.model} gives values that are not finite in {job.dtype}. {fix}")
    return rows
