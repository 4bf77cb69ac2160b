"""Embeddings of images or lines of text, from a frozen Hugging Face model."""

from __future__ import annotations

import io
import os
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Literal, NamedTuple, Optional

import numpy as np

import featcache as fc
from featcache.inputs.reading import is_url, read_bytes
from featcache.inputs.rows.formats.archives import ArchiveRow
from featcache.inputs.text import check_text, open_text
from featcache.recipes.common.archives import ARCHIVES, Packed, samples_in, text_in
from featcache.recipes.common.dataset_files import find, folder_name, folder_tag_companions
from featcache.recipes.common.extras import require
from featcache.recipes.common.parts import Part, Parts

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor

IMAGES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm")
TEXTS = (".txt", ".txt.gz")
TABLES = tuple(kind + packing for kind in (".csv", ".tsv", ".json", ".jsonl", ".parquet") for packing in ("", ".gz"))
PART = 4096  # lines to an input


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

    version = 1
    fetch = False  # the tag needs the original's folder
    _reads_archives = True

    def __post_init__(self) -> None:
        require("embed", "torch", "transformers", "PIL")
        if self.batch_size < 1 or (self.max_length is not None and self.max_length < 3):
            raise fc.UsageError("batch_size must be 1 or more, and max_length 3 or more.")
        if self.pooling not in ("auto", "mean", "cls", "pooler", "none"):
            raise fc.UsageError(f"pooling is {self.pooling!r}. Give auto, mean, cls, pooler or none.")

    def expand(self, path: str) -> Iterator[Part]:
        for file in find(path, IMAGES, TEXTS, ARCHIVES):
            if file.lower().endswith(TABLES):
                raise fc.UsageError(f"{file} is a table. Give it as --rows, to embed its column `text`.")
            yield from [file] if file.lower().endswith((*IMAGES, *ARCHIVES)) else Parts(_lines, PART).inputs(file)

    def companions(self, path: str) -> list[str]:
        return folder_tag_companions(path)

    def setup(self) -> None:
        from featcache.recipes.embed.encoder import Encoder

        self.parts = Parts(_lines, PART)
        self.encoder = Encoder(self)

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
            given, wanted = ("an image", "text") if _is_image(path) else ("no image", "images")
            raise fc.Error(f"{path} is {given}, but {self.model} takes {wanted}. Narrow --inputs with a glob.")
        tags = {"class": folder_name(path)}
        if _is_image(path):
            return fc.Sample(data=path, tags=tags)
        return (
            fc.Sample(data=Line(f"{path}, line {number}", text), tags={**tags, "line": number})
            for number, text in self.parts.read(item)
        )

    def compute_batch(self, items: list[Line | Packed | str]) -> list[dict[str, Tensor | str]]:
        """`embedding` is (width,) or, without pooling, (tokens, width). A line's sample has its `text` too."""
        lines = [item for item in items if isinstance(item, Line)]
        for line in lines:
            check_text(line.text, line.where)
        # A model such as CLIP takes both kinds, so a batch may hold both.
        of_lines = iter(self.encoder.texts([line.text for line in lines]) if lines else [])
        images = [_load_image(item) for item in items if not isinstance(item, Line)]
        of_images = iter(self.encoder.images(images) if images else [])
        return [
            {"embedding": next(of_lines), "text": item.text}
            if isinstance(item, Line)
            else {"embedding": next(of_images)}
            for item in items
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


def _load_image(path: Packed | str) -> Image:
    """RGB, and upright as a viewer shows it."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    with io.BytesIO(path.data if isinstance(path, Packed) else read_bytes(path)) as file:
        try:
            image = ImageOps.exif_transpose(Image.open(file))
            if image.mode.startswith("I;16"):  # converting would turn all but the darkest pixels white
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            elif image.mode in ("I", "F"):
                raise fc.Error(f"{path} has 32-bit pixels, whose range is unknown. Save it with 8 or 16 bits.")
            return image.convert("RGB")
        except UnidentifiedImageError:
            raise fc.Error(f"{path} is empty, or no image in a format that Pillow reads.") from None
        except (OSError, SyntaxError, Image.DecompressionBombError) as error:
            raise fc.Error(f"{path} is cut off, damaged or too large: {error}") from None
