"""Reading an image, and its views."""

from __future__ import annotations

import io
import math
import random
import zlib
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

import featcache as fc
from featcache.inputs.filesystem import public
from featcache.inputs.reading import read_bytes
from featcache.progress import say
from featcache.recipes.common.archives import Packed

if TYPE_CHECKING:
    from PIL.Image import Image

_AREAS = (0.4, 1.0)  # of the image, for a random crop
_STRETCH = math.log(4 / 3)  # by which a crop's shape may differ from the image's


class ImageView(NamedTuple):
    box: tuple[int, int, int, int]  # left, top, right, bottom, in pixels of the upright image
    mirrored: bool

    def of(self, image: Image) -> Image:
        from PIL import ImageOps

        return ImageOps.mirror(image.crop(self.box)) if self.mirrored else image.crop(self.box)


def views_of(image: Image, count: int) -> list[ImageView]:
    """The whole, its mirror image, and then random crops. The pixels seed those, so every worker draws the same."""
    whole = (0, 0, image.width, image.height)
    views = [ImageView(whole, False), ImageView(whole, True)]
    draw = random.Random(zlib.crc32(image.tobytes())).random  # the one method that no Python version changes
    while len(views) < count:
        area = _AREAS[0] + draw() * (_AREAS[1] - _AREAS[0])
        stretch = math.exp((2 * draw() - 1) * min(_STRETCH, -math.log(area)))  # no more than fits
        width = max(1, round(image.width * math.sqrt(area * stretch)))
        height = max(1, round(image.height * math.sqrt(area / stretch)))
        left = int(draw() * (image.width - width + 1))
        top = int(draw() * (image.height - height + 1))
        views.append(ImageView((left, top, left + width, top + height), draw() < 0.5))
    return views[:count]


def load_image(path: Packed | str) -> Image:
    """RGB, and upright as a viewer shows it."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    with io.BytesIO(path.data if isinstance(path, Packed) else read_bytes(path)) as file:
        try:
            opened = Image.open(file)
            if opened.format != "MPO" and getattr(opened, "is_animated", False):  # a camera's MPO holds a preview
                say(f"Warning: {public(str(path))} has several frames or pages. Only the first is embedded.")
            image = ImageOps.exif_transpose(opened)
            if image.mode.startswith("I;16"):  # converting would turn all but the darkest pixels white
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            elif image.mode in ("I", "F"):
                raise fc.Error(f"{path} has 32-bit pixels, whose range is unknown. Save it with 8 or 16 bits.")
            return image.convert("RGB")
        except UnidentifiedImageError:
            raise fc.Error(f"{path} is empty, or no image in a format that Pillow reads.") from None
        except (OSError, SyntaxError, Image.DecompressionBombError) as error:
            raise fc.Error(f"{path} is cut off, damaged or too large: {error}") from None
