"""The model behind the `embed` recipe. Importing this takes seconds, so only workers do."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from tokenizers import normalizers

import featcache as fc
from featcache.progress import say
from featcache.recipes.embed import loaded
from featcache.recipes.embed.loaded import library, load_part
from featcache.recipes.embed.published import MODEL_FILE, Published, read_published
from featcache.recipes.embed.sentence_encoder import SentenceEncoder

if TYPE_CHECKING:
    from PIL.Image import Image

    from featcache.recipes.embed.job import Embed


def encoder_for(job: Embed) -> Encoder | SentenceEncoder:
    """The model's files choose the encoder. The installed libraries do not, since they may differ between nodes."""
    published = read_published(job)
    if published.is_partial:
        say(
            f"Warning: {MODEL_FILE} of {job.model} cannot be fetched, so any default prompt or truncate_dim in it is "
            "not applied. Fetch that file where the hub can be reached; if it sets either, build with --redo LABEL."
        )
    return SentenceEncoder(job, published) if job.pooling == "auto" and published.further else Encoder(job, published)


class Encoder:
    """A frozen model with its preprocessing and pooling."""

    def __init__(self, job: Embed, published: Published) -> None:
        self.job = job
        self.published = published
        self.device = loaded.device_of(job)
        model, self.has_pooler = loaded.load_model(job)
        self.paired = hasattr(model, "get_image_features") and hasattr(model, "get_text_features")  # as CLIP
        self.takes_images = self.paired or model.main_input_name == "pixel_values"
        self.takes_text = self.paired or model.main_input_name == "input_ids"
        if not self.takes_images and not self.takes_text:
            raise fc.UsageError(
                f"{job.model} takes neither images nor text, but {model.main_input_name}. Choose another model."
            )
        if self.paired and job.pooling != "auto":
            raise fc.UsageError(f"{job.model} projects images and text into one space itself. Leave pooling at auto.")
        has_decoder = (
            model.config.is_encoder_decoder and type(model.config) not in library.MODEL_FOR_TEXT_ENCODING_MAPPING
        )
        self.model = loaded.on_device(job, model.get_encoder() if has_decoder else model)
        self.pooling = published.pooling or "auto" if job.pooling == "auto" else job.pooling
        if self.takes_images:
            self.processor = load_part(job, library.AutoImageProcessor)
        if self.takes_text:
            self._load_tokenizer()
        if model.config.model_type == "vit_mae":
            # Even in eval mode, it shuffles its patches and drops most of them.
            model.embeddings.random_masking = _all_patches

    def _load_tokenizer(self) -> None:
        job, published = self.job, self.published
        self.tokenizer = tokenizer = load_part(job, library.AutoTokenizer)
        limit = loaded.token_limit(job, self.model.config, tokenizer.model_max_length)
        self.max_length = job.max_length or published.max_length or limit
        tokenizer.padding_side = "right"  # so that a line's positions do not depend on its batch
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
        if published.lower_case and tokenizer.is_fast:  # unlike str.lower, this spares a [SEP] in the line
            backend = tokenizer.backend_tokenizer
            later = [] if backend.normalizer is None else [backend.normalizer]
            backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *later])
        self.unpooled = 0  # tokens at a line's start
        if published.prompt and not published.pools_prompt and job.pooling == "auto":
            tokens = self._tokenize([""])["input_ids"][0].tolist()
            self.unpooled = len(tokens) - (tokens[-1] in tokenizer.all_special_ids)

    def _tokenize(self, lines: list[str]) -> Any:
        lines = [self.published.prompt + line for line in lines]
        if self.published.lower_case and not self.tokenizer.is_fast:
            lines = [line.lower() for line in lines]
        if self.job.max_length and (length := loaded.full_length(self.model.config)):
            cut = self.tokenizer(lines, truncation=True, max_length=self.max_length)
            return self.tokenizer.pad(cut, padding="max_length", max_length=length, return_tensors="pt")
        padding = "max_length" if self.paired else "longest"  # as such models were trained
        return self.tokenizer(lines, padding=padding, truncation=True, max_length=self.max_length, return_tensors="pt")

    @torch.inference_mode()
    def texts(self, lines: list[str]) -> list[torch.Tensor]:
        batch = self._tokenize(lines).to(self.device)
        if self.paired:
            return self._finish(_projected(self.model.get_text_features(**batch)))
        spans = [slice(self.unpooled, count) for count in batch["attention_mask"].sum(1).tolist()]
        return self._finish(self._pool(self.model(**batch), spans, "mean"))

    @torch.inference_mode()
    def images(self, images: list[Image]) -> list[torch.Tensor]:
        batch = self.processor(images=images, return_tensors="pt").to(self.device, getattr(torch, self.job.dtype))
        if self.paired:
            return self._finish(_projected(self.model.get_image_features(**batch)))
        return self._finish(self._pool(self.model(**batch), [slice(None)] * len(images), "pooler"))

    def _pool(self, output: Any, spans: list[slice], default: str) -> list[torch.Tensor]:
        """`spans` has the tokens that count, for each item of the batch."""
        tokens = output.last_hidden_state
        is_map = tokens.ndim == 4  # a convolutional net's (batch, width, rows, columns)
        if is_map:
            tokens = tokens.flatten(1, 2) if loaded.has_channels_last(self.model) else tokens.flatten(2).transpose(1, 2)
        pooled = getattr(output, "pooler_output", None) if self.has_pooler else None
        pooling = default if self.pooling == "auto" else self.pooling
        if pooling == "pooler" and pooled is not None:
            return list(pooled.flatten(1))
        if pooling == "pooler" and self.pooling == "auto":
            pooling = "mean" if is_map else "cls"
        if pooling == "pooler" or (pooling == "cls" and is_map):
            raise fc.Error(f"{self.job.model} has no trained {pooling} output. Add --set pooling=mean.")
        rows = [row[span] for row, span in zip(tokens, spans)]
        if not all(map(len, rows)):
            raise fc.Error(f"{self.job.model} finds no token in this text. Leave it out, or raise max_length.")
        if pooling == "cls":
            return [row[0] for row in rows]
        return rows if pooling == "none" else [row.float().mean(0) for row in rows]

    def _finish(self, rows: list[torch.Tensor]) -> list[torch.Tensor]:
        if self.job.pooling == "auto":
            # sentence-transformers scales first, so a shortened vector is shorter than 1.
            if "Normalize" in self.published.modules and self.job.normalize is None:
                rows = [loaded.unit_length(row) for row in rows]
            rows = [row[: self.published.truncate_dim] for row in rows]
        return loaded.to_store(self.job, rows)


def _all_patches(patches: torch.Tensor, noise: object = None) -> tuple[torch.Tensor, None, None]:
    return patches, None, None


def _projected(output: Any) -> list[torch.Tensor]:
    return list(getattr(output, "pooler_output", output))  # transformers 4 returns the tensor itself
