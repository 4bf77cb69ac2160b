"""Embeddings of images or lines of text, from a frozen Hugging Face model."""

from __future__ import annotations

import os
import re
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Literal, NamedTuple, Optional, Union

import numpy as np

import featcache as fc
from featcache.format.plan import Plan
from featcache.inputs.reading import is_url
from featcache.inputs.rows.formats import kind_of_file
from featcache.inputs.rows.formats.archives import ArchiveRow
from featcache.inputs.text import check_text, open_text
from featcache.job.release1.errata import Erratum
from featcache.job.settings import Contents
from featcache.recipes.common.archives import ARCHIVES, Packed, samples_in, text_in
from featcache.recipes.common.dataset_files import find, folder_name, folder_tag_companions
from featcache.recipes.common.extras import require
from featcache.recipes.common.parts import Part, Parts
from featcache.recipes.embed.contents import contents_of
from featcache.recipes.embed.images import load_image, views_of

if TYPE_CHECKING:
    from PIL.Image import Image

IMAGES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm")
TEXTS = (".txt", ".txt.gz")
TABLES = ("jsonl", "json", "csv", "tsv", "parquet")
PART = 4096  # lines to an input
# A line of a list of images, with or without a label.
_NAMES_IMAGE = re.compile(rf"(\S+|\S*/.*)({'|'.join(map(re.escape, IMAGES))})([\s,]+\d+)*", re.IGNORECASE)


class Line(NamedTuple):
    where: str  # for messages
    text: str


@dataclass
class Embed(fc.Job):
    """An embedding of each image, or of each line of text files, from a frozen Hugging Face model.

    Each worker holds one copy of the model, and workers take the GPUs in turn: set --workers to a few for each GPU.
    """

    model: str = field(metadata={"help": "A name on the Hugging Face hub, such as facebook/dinov2-small, or a folder."})
    revision: str = field(default="main", metadata={"help": "The model's branch, tag or commit."})
    pooling: Literal["auto", "mean", "cls", "pooler", "none"] = field(
        default="auto", metadata={"help": "How tokens become one vector; none keeps them all."}
    )
    normalize: Optional[bool] = field(
        default=None, metadata={"help": "Scale to length 1; by default, if the model is published that way."}
    )
    max_length: Optional[int] = field(
        default=None, metadata={"help": "Tokens after which a line is cut; by default, the model's limit."}
    )
    dtype: Literal["float32", "float16", "bfloat16"] = field(
        default="float32", metadata={"help": "The type that the model runs in, and the cache holds."}
    )
    batch_size: int = field(default=32, compare=False, metadata={"help": "Images or lines in one pass of the model."})
    device: Optional[str] = field(
        default=None, compare=False, metadata={"help": "A torch device for all workers; by default the GPUs in turn."}
    )
    views: int = field(
        default=1, metadata={"help": "Embeddings of each image: the whole, its mirror image, then random crops."}
    )
    # A plan that lacks this may hold the first release's faults.
    corrections: Union[int, Contents] = field(default=1, init=False, repr=False)
    model_contents: Optional[Contents] = field(default=None, init=False, repr=False)

    version = 1
    fetch = False  # the tag needs the original's folder
    _reads_archives = True

    def __post_init__(self) -> None:
        require("embed", "torch", "transformers", "PIL")
        if self.batch_size < 1 or (self.max_length is not None and self.max_length < 3):
            raise fc.UsageError("batch_size must be 1 or more, and max_length 3 or more.")
        if self.pooling not in ("auto", "mean", "cls", "pooler", "none"):
            raise fc.UsageError(f"pooling is {self.pooling!r}. Give auto, mean, cls, pooler or none.")
        if not isinstance(self.views, int) or self.views < 1:
            raise fc.UsageError(f"views is {self.views!r}. Give the number of embeddings of each image, 1 or more.")

    def _refresh_contents(self) -> None:
        self.model_contents = contents_of(os.fspath(self.model), self.revision)

    def _erratum(self, plan: Plan, inputs: Sequence[object]) -> Erratum | None:
        self.corrections = Embed.corrections
        unchecked = [producer.settings for producer in plan.producers if "corrections" not in producer.settings]
        if not any("model" in settings for settings in unchecked):
            return None
        from featcache.recipes.embed.release1 import faults_with

        faults = faults_with(self, has_text=not all(isinstance(item, str) and _is_image(item) for item in inputs))
        if faults is None:
            # The model is out of reach, and a finished cache needs none. An empty Contents leaves `corrections` out
            # of the plan, so the next build that can reach the model checks again.
            self.corrections = Contents()
        if not faults:
            return None
        return Erratum(f"With {self.model}, the first release {', and '.join(faults)}.", mended_by="rebuild")

    def expand(self, path: str) -> Iterator[Part]:
        for file in find(path, IMAGES, TEXTS, ARCHIVES):
            if kind_of_file(file) in TABLES:
                raise fc.UsageError(f"{file} is a table. Give it as --rows, to embed its column `text`.")
            yield from [file] if file.lower().endswith((*IMAGES, *ARCHIVES)) else Parts(_lines, PART).inputs(file)

    def companions(self, path: str) -> list[str]:
        return folder_tag_companions(path)

    def setup(self) -> None:
        from featcache.recipes.embed.encoder import encoder_for

        self.parts = Parts(_lines, PART)
        self.encoder = encoder_for(self)
        if self.views > 1 and not self.encoder.takes_images:
            raise fc.UsageError(f"views is for images, but {self.model} takes text. Leave it at 1.")

    def samples(self, item: Part | dict[str, object]) -> fc.Sample | Iterable[fc.Sample]:
        encoder = self.encoder
        if isinstance(item, ArchiveRow):
            choices = [IMAGES] * encoder.takes_images + [(".txt",)] * encoder.takes_text
            return samples_in(item, choices, partial(_packed_sample, item))
        if isinstance(item, dict):
            if not (encoder.takes_text and isinstance(text := item.get("text"), str)):
                raise fc.Error("A table's row needs text in a column named `text`, and a model that takes text.")
            return fc.Sample(data=Line("The row", text))
        path = item[0] if isinstance(item, tuple) else item
        if not isinstance(path, str) or not (os.path.isabs(path) or is_url(path)):
            raise fc.Error(f"{item!r} is no file. Give a file of lines as --inputs lines.txt, without an @.")
        if not (encoder.takes_images if _is_image(path) else encoder.takes_text):
            given, wanted = ("an image", "text") if _is_image(path) else ("not an image", "images")
            raise fc.Error(f"{path} is {given}, but {self.model} takes {wanted}. Narrow --inputs with a glob.")
        tags = {"class": folder_name(path)}
        if _is_image(path):
            return fc.Sample(data=path, tags=tags)
        lines = list(self.parts.read(item))
        if encoder.takes_images and lines and all(_NAMES_IMAGE.fullmatch(text) for _, text in lines):
            raise fc.Error(
                f"{path} lists images, whose names would be embedded as text. For the images, give their paths alone, "
                "as --inputs @FILE. For the names, give a table with the column `text` as --rows."
            )
        return (
            fc.Sample(data=Line(f"{path}, line {number}", text), tags={**tags, "line": number})
            for number, text in lines
        )

    def compute_batch(self, items: list[Line | Packed | str]) -> list[dict[str, object]]:
        """`embedding` is (width,) or, without pooling, (tokens, width). A line's sample has its `text` too."""
        # A model such as CLIP takes both kinds, so a batch may hold both.
        lines = [item for item in items if isinstance(item, Line)]
        of_lines = iter(self._of_lines(lines) if lines else [])
        images = [load_image(item) for item in items if not isinstance(item, Line)]
        of_images = iter(self._of_images(images) if images else [])
        return [next(of_lines if isinstance(item, Line) else of_images) for item in items]

    def _of_lines(self, lines: list[Line]) -> list[dict[str, object]]:
        if self.views > 1:
            raise fc.Error(f"{lines[0].where} is text, but views is for images. Embed text in a build of its own.")
        for line in lines:
            check_text(line.text, line.where)
        rows = self.encoder.texts([line.text for line in lines])
        return [{"embedding": row, "text": line.text} for row, line in zip(rows, lines)]

    def _of_images(self, images: list[Image]) -> list[dict[str, object]]:
        """Several views are `embedding`'s first axis. `boxes` is (views, 4) in pixels, and `mirrored` (views,)."""
        import torch

        if self.views == 1:
            return [{"embedding": row} for row in self.encoder.images(images)]
        views = [views_of(image, self.views) for image in images]
        passes = [  # one for each view, so that batch_size still bounds the memory
            self.encoder.images([own[number].of(image) for image, own in zip(images, views)])
            for number in range(self.views)
        ]
        return [
            {
                "embedding": torch.stack(rows),
                "boxes": np.array([view.box for view in own], np.int32),
                "mirrored": np.array([view.mirrored for view in own]),
            }
            for rows, own in zip(zip(*passes), views)
        ]


def _packed_sample(row: ArchiveRow, member: Packed) -> fc.Sample:
    label = text_in(row["cls"], member) if "cls" in row else os.path.basename(os.path.dirname(member.name))
    data = member if _is_image(member.name) else Line(str(member), text_in(member.data, member))
    return fc.Sample(data=data, tags={"class": label, "member": member.name})


def _is_image(path: str) -> bool:
    return path.lower().endswith(IMAGES)


def _lines(path: str) -> Generator[tuple[int, str], None, None]:
    """Each line that is not blank, with its number."""
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            if text := line.lstrip("\ufeff").strip():
                yield number, text
