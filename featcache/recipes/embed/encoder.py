"""The model behind the `embed` recipe. Importing this takes seconds, so only workers do."""

from __future__ import annotations

import json
import os
from typing import TYPE_CHECKING, Any

import torch
import transformers
from transformers.utils.hub import cached_file

import featcache as fc

if TYPE_CHECKING:
    from PIL.Image import Image

    from featcache.recipes.embed.job import Embed

# sentence-transformers' names for what `_pool` does.
_MODES = {"mean_tokens": "mean", "mean": "mean", "cls_token": "cls", "cls": "cls"}


class Encoder:
    """A frozen model with its preprocessing and pooling."""

    def __init__(self, job: Embed) -> None:
        self.job, self.name = job, os.path.expanduser(job.model)
        worker, gpus = int(os.environ.get("FEATCACHE_WORKER", 0)), torch.cuda.device_count()
        self.device = job.device or (f"cuda:{worker % gpus}" if gpus else "cpu")
        self.dtype = getattr(torch, job.dtype)
        library: Any = transformers
        library.logging.set_verbosity_error()  # every worker would print the same report
        library.logging.disable_progress_bar()
        source = {"revision": job.revision, "trust_remote_code": False}
        try:
            config = library.AutoConfig.from_pretrained(self.name, **source)
            # Of a model like T5, sentence-transformers publishes the encoder alone.
            is_t5 = config.is_encoder_decoder and type(config) in library.MODEL_FOR_TEXT_ENCODING_MAPPING
            loader = library.AutoModelForTextEncoding if is_t5 else library.AutoModel
            model, report = loader.from_pretrained(self.name, dtype=self.dtype, output_loading_info=True, **source)
            self.paired = hasattr(model, "get_image_features") and hasattr(model, "get_text_features")  # as CLIP
            self.takes_images = self.paired or model.main_input_name == "pixel_values"
            self.takes_text = self.paired or model.main_input_name == "input_ids"
            if self.takes_images:
                self.processor = library.AutoImageProcessor.from_pretrained(self.name, **source)
            if self.takes_text:
                self.tokenizer = library.AutoTokenizer.from_pretrained(self.name, **source)
        except (OSError, ValueError, ImportError) as error:
            raise fc.UsageError(f"The model {job.model} does not load: {str(error).strip()}") from None
        if not self.takes_images and not self.takes_text:
            raise fc.UsageError(f"{job.model} takes neither images nor text, but {model.main_input_name}.")

        # transformers fills the weights that a checkpoint lacks with random numbers, other ones in each worker.
        missing = sorted(name for name in report["missing_keys"] if not name.endswith("num_batches_tracked"))
        self.has_pooler = not any("pooler" in name for name in missing)
        if needed := [name for name in missing if "pooler" not in name]:
            raise fc.UsageError(f"{job.model} lacks {len(needed)} weights, such as {needed[0]}. Choose another model.")
        if self.paired and job.pooling != "auto":
            raise fc.UsageError(f"{job.model} projects images and text into one space itself. Leave pooling at auto.")
        model = model.get_encoder() if config.is_encoder_decoder and not is_t5 else model
        try:
            self.model = model.eval().to(self.device)
        except (RuntimeError, AssertionError) as error:  # torch built without CUDA asserts
            raise fc.UsageError(
                f"{job.model} cannot run on the device {self.device}: {str(error).splitlines()[0]}. "
                "Give fewer --workers if its memory is full, or another device, as in --set device=cpu."
            ) from None
        self._follow_recipe_of_model()

    def _follow_recipe_of_model(self) -> None:
        """A sentence-transformers model says how it was trained to be pooled, scaled and cut."""
        job = self.job
        modules = {module["type"].rpartition(".")[2]: module["path"] for module in self._json("modules.json") or []}
        self.pooling: str = job.pooling
        if job.pooling == "auto" and "Pooling" in modules:
            told = self._json(f"{modules['Pooling']}/config.json") or {}
            modes = [name[13:] for name, on in told.items() if name.startswith("pooling_mode_") and on]
            mode = str(told.get("pooling_mode") or " and ".join(modes))
            others = sorted(set(modules) - {"Transformer", "Pooling", "Normalize"})
            if others or mode not in _MODES:
                raise fc.UsageError(
                    f"{job.model} is published with {', '.join(others) or mode} after the transformer, which this "
                    "recipe does not run. For the transformer's own output, add --set pooling=mean."
                )
            self.pooling = _MODES[mode]
        self.normalize = "Normalize" in modules and job.pooling == "auto" if job.normalize is None else job.normalize
        if self.takes_text:
            config = self.model.config.get_text_config()
            limit = min(self.tokenizer.model_max_length, getattr(config, "max_position_embeddings", None) or 1 << 20)
            if job.max_length and job.max_length > limit:
                raise fc.UsageError(f"max_length is {job.max_length}, but {job.model} takes {limit} tokens at most.")
            published = (self._json("sentence_bert_config.json") or {}).get("max_seq_length") if modules else None
            self.max_length = job.max_length or published or limit
            self.tokenizer.padding_side = "right"  # so that a line's positions do not depend on its batch
            if self.tokenizer.pad_token is None:
                self.tokenizer.pad_token = self.tokenizer.eos_token

    def _json(self, name: str) -> Any:
        path = cached_file(self.name, name, revision=self.job.revision, _raise_exceptions_for_missing_entries=False)
        if path is None:
            return None
        with open(path, encoding="utf-8") as file:
            return json.load(file)

    @torch.inference_mode()
    def texts(self, lines: list[str]) -> list[torch.Tensor]:
        # SigLIP reads its last position, and was trained on lines padded to the full length.
        padding = "max_length" if self.paired else "longest"
        batch = self.tokenizer(lines, padding=padding, truncation=True, max_length=self.max_length, return_tensors="pt")
        batch = batch.to(self.device)
        if self.paired:
            return self._finish(_projected(self.model.get_text_features(**batch)))
        return self._finish(self._pool(self.model(**batch), batch["attention_mask"].bool(), "mean"))

    @torch.inference_mode()
    def images(self, images: list[Image]) -> list[torch.Tensor]:
        batch = self.processor(images=images, return_tensors="pt").to(self.device, self.dtype)
        if self.paired:
            return self._finish(_projected(self.model.get_image_features(**batch)))
        return self._finish(self._pool(self.model(**batch), None, "pooler"))

    def _pool(self, output: Any, mask: torch.Tensor | None, default: str) -> list[torch.Tensor]:
        tokens = output.last_hidden_state
        is_map = tokens.ndim == 4  # a convolutional net's (batch, width, rows, columns)
        tokens = tokens.flatten(2).transpose(1, 2) if is_map else tokens
        pooled = getattr(output, "pooler_output", None) if self.has_pooler else None
        pooling = default if self.pooling == "auto" else self.pooling
        if pooling == "pooler" and pooled is not None:
            return list(pooled.flatten(1))
        if pooling == "pooler" and self.pooling == "auto":
            pooling = "mean" if is_map else "cls"
        if pooling == "pooler" or (pooling == "cls" and is_map):
            raise fc.Error(f"{self.job.model} has no trained {pooling} output. Add --set pooling=mean.")
        if pooling == "cls":
            return list(tokens[:, 0])
        rows = list(tokens) if mask is None else [row[:count] for row, count in zip(tokens, mask.sum(1).tolist())]
        return rows if pooling == "none" else [row.float().mean(0) for row in rows]

    def _finish(self, rows: list[torch.Tensor]) -> list[torch.Tensor]:
        if self.normalize:
            rows = [torch.nn.functional.normalize(row.float(), dim=-1) for row in rows]
        rows = [row.to("cpu", self.dtype, copy=True) for row in rows]
        if not all(row.isfinite().all() for row in rows):
            raise fc.Error(f"{self.job.model} gives values that are not finite in {self.job.dtype}. Try a wider dtype.")
        return rows


def _projected(output: Any) -> list[torch.Tensor]:
    return list(getattr(output, "pooler_output", output))  # transformers 4 returns the tensor itself
