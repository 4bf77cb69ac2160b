"""A sample as a PNG: a bird's-eye view, a spectrogram, or a panel for each array."""

from __future__ import annotations

import io
import itertools
import math
import textwrap
import warnings
from collections.abc import Iterator

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from featcache.draw.scene import scene_of
from featcache.draw.values import Array, Features, Tag, Tags, Value
from featcache.errors import Error
from featcache.units import show_text

PANELS = 12
CELLS = 2048  # along one side of a heat map, which no picture could show more of
STYLE = {
    "font.size": 9,
    "text.parse_math": False,  # keys and names are data, and may hold dollar signs
    "axes.edgecolor": "#c3c7cd",
    "axes.labelcolor": "#565d66",
    "axes.titlelocation": "left",
    "axes.titlesize": 9,
    "xtick.color": "#565d66",
    "ytick.color": "#565d66",
}


def draw(sample: Features, key: str, tags: Tags) -> bytes:
    with matplotlib.style.context(["default", STYLE]), warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(dpi=110, layout="constrained")
        fbank = sample.get("fbank")
        if scene := scene_of(sample, tags):
            scene.draw(figure)
        elif isinstance(fbank, np.ndarray) and fbank.ndim in (2, 3) and fbank.size:
            _spectrogram(figure, fbank.reshape(-1, *fbank.shape[-2:])[:8], tags.get("duration"), sample.get("text"))
        else:
            _panels(figure, sample)
        facts = [
            f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value}" for name, value in tags.items()
        ]
        width = int(figure.get_figwidth() * 11)
        lines = textwrap.wrap(show_text("  ".join(facts)), width, max_lines=2, placeholder=" …", break_on_hyphens=False)
        title = "\n".join([_cut(key, width), *lines])
        figure.suptitle(title, x=0.012, ha="left", fontsize=10)
        picture = io.BytesIO()
        figure.savefig(picture, format="png", metadata={"Software": None})
    return picture.getvalue()


def _cut(text: str, width: int) -> str:
    text = show_text(text[: width + 1])
    return text if len(text) <= width else text[: width - 1] + "…"


def _spectrogram(figure: Figure, channels: Array, seconds: Tag | None, text: Value) -> None:
    """`channels` is (channels, frames, filters)."""
    figure.set_size_inches(11, 1.4 + 2.4 * len(channels))
    duration = seconds if isinstance(seconds, (int, float)) and 0 < seconds < math.inf else None
    _, frames, filters = channels.shape
    extent = (0, duration or frames, 0, filters)
    values = channels[:, :: math.ceil(frames / (4 * CELLS))].astype(np.float64)
    finite = values[np.isfinite(values)]
    # Digital silence lies far below everything else, and would take half the colours.
    low, high = (np.percentile(finite, 2), finite.max()) if finite.size else (0, 1)
    grid = figure.subplots(len(channels), squeeze=False, sharex=True)[:, 0]
    for axes, channel in zip(grid, values):
        image = axes.imshow(channel.T, "magma", aspect="auto", origin="lower", extent=extent, vmin=low, vmax=high)
        axes.set_ylabel("mel filter")
    grid[-1].set_xlabel("seconds" if duration else "frame")
    if isinstance(text, str) and text:
        grid[0].set_title(textwrap.fill(_cut(text, 240), 125), style="italic")
    figure.colorbar(image, ax=list(grid), label="log energy", pad=0.01)


def _arrays(value: Value, name: str) -> Iterator[tuple[str, Array]]:
    if isinstance(value, dict):
        for step, child in value.items():
            yield from _arrays(child, f"{name}.{step}" if name else str(step))
    elif isinstance(value, list) and value and all(isinstance(part, (int, float)) for part in value):
        if (array := np.array(value)).dtype != object:
            yield name, array
    elif isinstance(value, (list, tuple)):
        for place, child in enumerate(value):
            yield from _arrays(child, f"{name}[{place}]")
    elif isinstance(value, np.ndarray) and value.size and value.ndim:
        yield name, value


def _panels(figure: Figure, sample: Features) -> None:
    arrays = [found for name, value in sample.items() for found in _arrays(value, name)]
    if not arrays:
        raise Error("This sample holds no array to draw. Choose another, or leave out --png.")
    if len(arrays) > PANELS:
        figure.supxlabel(f"The {PANELS} largest of {len(arrays):,} arrays", fontsize=9)
        largest = sorted(range(len(arrays)), key=lambda place: -arrays[place][1].size)[:PANELS]
        arrays = [arrays[place] for place in sorted(largest)]
    columns = 1 if len(arrays) == 1 else 2 if len(arrays) <= 4 else 3
    rows = math.ceil(len(arrays) / columns)
    figure.set_size_inches(max(8, 4.2 * columns), 0.6 + (4.4 if len(arrays) == 1 else 3) * rows)
    for axes, found in itertools.zip_longest(figure.subplots(rows, columns, squeeze=False).flat, arrays):
        if found is None:
            axes.remove()
        else:
            name, array = found
            note = _heat_map(figure, axes, array.squeeze() if array.size > 1 else array.ravel())
            axes.set_title(f"{_cut(name, 28)}  {array.dtype} {array.shape}{note}")


def _heat_map(figure: Figure, axes: Axes, array: Array) -> str:
    """Draws an array of any rank, and returns what the title should add."""
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    if (picture := _as_picture(array)) is not None:
        axes.imshow(picture)
        return ""
    note = ""
    if array.ndim == 1 and len(array) > 64:  # wrapped like text, since one long row shows nothing
        width = 1 << math.ceil(math.log2(len(array)) / 2)
        array = np.pad(array.astype(np.float64), (0, -len(array) % width), constant_values=np.nan).reshape(-1, width)
        note = f", {width} to a row"
    elif array.ndim == 1:
        array = array[None]
        axes.set_yticks([])
    elif array.ndim > 2 and min(array.shape[-2:]) >= 16:
        array, note = _tiled(array.reshape(-1, *array.shape[-2:]))
    elif array.ndim > 2:
        array, note = array.reshape(-1, array.shape[-1]), ", stacked"
    height, width = array.shape
    thinned = array[:: math.ceil(height / CELLS), :: math.ceil(width / CELLS)].astype(np.float64)
    values = np.ma.MaskedArray(
        thinned.clip(-1e300, 1e300), mask=~np.isfinite(thinned)
    )  # matplotlib subtracts the limits
    low, high = (values.min(), values.max()) if values.count() else (0, 1)
    signed = low < 0 < high and max(-low, high) < 10 * min(-low, high)
    if signed:  # so that zero is white
        high = max(-low, high)
        low = -high
    image = axes.imshow(
        values,
        matplotlib.colormaps["RdBu_r" if signed else "viridis"].with_extremes(bad="#b8bcc2"),
        aspect="equal" if min(height, width) >= 16 and 1 / 3 <= height / width <= 3 else "auto",
        extent=(-0.5, width - 0.5, height - 0.5, -0.5),
        vmin=low,
        vmax=high,
    )
    figure.colorbar(image, cax=axes.inset_axes((1.02, 0, 0.035, 1)))
    return note


def _as_picture(array: Array) -> Array | None:
    """(rows, columns, 3 or 4), if the array looks like a colour image with its channels first or last."""
    if array.ndim == 3 and array.shape[0] == 3:
        array = np.moveaxis(array, 0, -1)
    if array.ndim != 3 or array.shape[2] not in (3, 4) or min(array.shape[:2]) < 16:
        return None
    if array.dtype == np.uint8:
        return array if array.max() > 1 else array * 255
    return array.astype(np.float32) if array.min() >= 0 and array.max() <= 1 else None


def _tiled(planes: Array) -> tuple[Array, str]:
    """The first of (planes, rows, columns) side by side, with gaps between."""
    shown = min(len(planes), 16)
    across = math.ceil(math.sqrt(shown))
    gap = max(planes.shape[1:]) // 32 + 1
    margins = ((0, -shown % across), (0, gap), (0, gap))
    framed = np.pad(planes[:shown].astype(np.float64), margins, constant_values=np.nan)
    sheet = np.block([list(framed[row : row + across]) for row in range(0, shown, across)])[:-gap, :-gap]
    return sheet, ", tiled" if shown == len(planes) else f", first {shown} tiled"
