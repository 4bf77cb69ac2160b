"""The bird's-eye view of a driving sample. A recipe's samples are recognised by their features' names and shapes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import Collection, LineCollection, PolyCollection
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from numpy.typing import ArrayLike

from featcache.draw.values import Array, Features, Tags, Value
from featcache.units import show_text

if TYPE_CHECKING:
    from matplotlib.typing import LineStyleType

EGO, VEHICLE, PERSON, CYCLE, OTHER = "#d1372b", "#2a6fc9", "#e58a00", "#12996b", "#7d6b9e"
LABELS = (VEHICLE, PERSON, CYCLE, OTHER, "#c9459b", "#1aa3b8", "#8a5a2b", "#73801c")
CAR = (4.6, 1.9)  # length and width, where a sample has none
# Argoverse's types by number; it stores no sizes.
AV2_TYPES = {
    0: ("vehicle", VEHICLE, CAR),
    1: ("pedestrian", PERSON, (0.9, 0.9)),
    2: ("two-wheeler", CYCLE, (2.2, 0.9)),
    3: ("two-wheeler", CYCLE, (1.9, 0.8)),
    4: ("vehicle", VEHICLE, (12.0, 2.6)),
}
NUPLAN_COLOURS = {"VEHICLE": VEHICLE, "PEDESTRIAN": PERSON, "BICYCLE": CYCLE}
NUPLAN_EGO, NUPLAN_AXLE = (5.176, 2.297), 1.461  # the Pacifica's size, and its centre's distance ahead of its rear axle


class Scene:
    """Gathers shapes in metres, then frames and draws them."""

    def __init__(self) -> None:
        self.layers: list[Collection] = []
        self.legend: dict[str, Artist] = {}
        self.framed: list[Array] = [np.zeros((0, 2))]
        self.cloud: Array | None = None

    def lines(
        self,
        lines: Sequence[Array],
        colour: str,
        label: str = "",
        *,
        frame: bool = True,
        width: float,
        zorder: int = 3,
        alpha: float | None = None,
        dashed: bool = False,
    ) -> None:
        """Each line is (points, 2). `frame` says whether the view must hold them."""
        lines = [line for line in lines if len(line) > 1]
        if not lines:
            return
        dashes: LineStyleType = (0, (2, 1.2)) if dashed else "solid"
        self.layers.append(
            LineCollection(lines, colors=colour, linewidth=width, linestyle=dashes, alpha=alpha, zorder=zorder)
        )
        self.legend.setdefault(
            label, Line2D([], [], color=colour, linewidth=width, linestyle=dashes, alpha=alpha, zorder=zorder)
        )
        if frame:
            self.framed += lines

    def areas(self, corners: Array, colour: str, label: str, fill: float = 0.35, zorder: int = 4) -> None:
        """`corners` is (areas, points, 2)."""
        if len(corners):
            face = to_rgba(colour, fill)
            self.layers.append(
                PolyCollection(list(corners), facecolor=face, edgecolor=colour, linewidth=1, zorder=zorder)
            )
            self.legend.setdefault(label, Patch(facecolor=face, edgecolor=colour, linewidth=1))

    def boxes(
        self, poses: ArrayLike, sizes: ArrayLike, colour: str, label: str, frame: bool = True, fill: float = 0.35
    ) -> None:
        """`poses` is (boxes, 3): x, y, heading. `sizes` is length and width. A tick points ahead."""
        poses = np.asarray(poses, float).reshape(-1, 3)
        halves = np.asarray(sizes, float).reshape(-1, 1, 2) / 2
        shape = np.array([(1, 1), (-1, 1), (-1, -1), (1, -1), (0.3, 0), (1, 0)]) * halves
        # As complex numbers, points are turned by a multiplication.
        placed = (shape @ [1, 1j]) * np.exp(1j * poses[:, 2:]) + poses[:, :2] @ [[1], [1j]]
        points = np.stack([placed.real, placed.imag], -1)
        self.areas(points[:, :4], colour, label, fill)
        self.lines(list(points[:, 4:]), colour, frame=False, zorder=5, width=1)
        if frame:
            self.framed += list(points)

    def draw(self, figure: Figure) -> None:
        points = np.concatenate(self.framed).astype(float)
        points = points[(np.abs(points) < 1e9).all(axis=1)]
        low, high = (points.min(axis=0), points.max(axis=0)) if len(points) else (np.full(2, -5.0), np.full(2, 5.0))
        size = (high - low) + 0.12 * max(*(high - low), 2)
        size = np.maximum(size, size[::-1] * (1, 0.45))  # neither a sliver nor taller than wide
        figure.set_size_inches(9, 1.6 + 8.2 * min(size[1] / size[0], 0.85))
        axes = figure.subplots()
        if self.cloud is not None:
            self._draw_cloud(figure, axes, self.cloud)
        for layer in self.layers:
            axes.add_collection(layer, autolim=False)
        axes.update_datalim([(low + high - size) / 2, (low + high + size) / 2])
        axes.margins(0)
        axes.autoscale_view()
        axes.set_aspect("equal", "datalim")
        axes.set(xlabel="x, ahead (m)", ylabel="y, left (m)", axisbelow=True)
        axes.grid(color="#eef0f3")
        if entries := {label: handle for label, handle in self.legend.items() if label}:
            labels = [show_text(label[:24]) for label in entries]
            axes.legend(
                list(entries.values()),
                labels,
                ncols=min(len(labels), 7),
                columnspacing=1.2,
                frameon=False,
                loc="lower left",
                bbox_to_anchor=(0, 1),
                borderaxespad=0.2,
            )

    def _draw_cloud(self, figure: Figure, axes: Axes, cloud: Array) -> None:
        cloud = cloud[:: math.ceil(len(cloud) / 300_000)]
        cloud = cloud[np.argsort(cloud[:, 2])]  # what is higher hides what is lower
        low, high = np.percentile(cloud[:, 2], (2, 99))
        size = float(np.clip(12_000 / len(cloud), 0.35, 14))
        lightest = low - 0.3 * (high - low)  # the lightest greys would not show
        x, y, z = cloud.T
        dots = axes.scatter(x, y, s=size, c=z, cmap="bone_r", vmin=lightest, vmax=high, linewidths=0, zorder=2)
        axes.ignore_existing_data_limits = True  # a few far points must not set the view
        figure.colorbar(dots, ax=axes, label="z (m)", shrink=0.5, pad=0.015)


def scene_of(sample: Features, tags: Tags) -> Scene | None:
    """The view of a sample, or None if it is of no kind known here."""
    scene = Scene()
    _av2(scene, sample)
    _l5kit(scene, sample)
    _nuplan(scene, sample)
    _lidar(scene, sample, tags)
    return scene if scene.layers or scene.cloud is not None else None


def _get(tree: Features | Value, name: str, *shape: int | tuple[int, ...] | None) -> Array | None:
    """The array under `name`, if it has this shape. None is any length, and a tuple a choice of lengths."""
    value = tree.get(name) if isinstance(tree, dict) else None
    if isinstance(value, list) and len(value) == 1:  # nuPlan's features are batches of one
        value = value[0]
    if not isinstance(value, np.ndarray) or value.ndim != len(shape):
        return None
    return value if all(want is None or got in np.ravel(want) for got, want in zip(value.shape, shape)) else None


def _track(
    scene: Scene, past: Sequence[Array], future: Sequence[Array], colour: str, *, frame: bool = True, width: float = 1.2
) -> None:
    is_own = colour == EGO
    scene.lines(past, colour, "past" if is_own else "", frame=frame, width=width, alpha=0.55)
    scene.lines(future, colour, "future" if is_own else "", frame=frame, width=width, dashed=True)


def _av2(scene: Scene, sample: Features) -> None:
    history = _get(sample, "history", None, None, 5)
    seen = None if history is None else _get(sample, "history_valid", *history.shape[:2])
    if history is not None and seen is not None and seen.size:
        agents = len(history)
        future, types = _get(sample, "future", agents, None, 5), _get(sample, "types", agents)
        known = None if future is None else _get(sample, "future_valid", *future.shape[:2])
        for agent in range(agents):
            name, colour, size = AV2_TYPES.get(0 if types is None else types[agent], ("other", OTHER, (1, 1)))
            name, colour = (name, colour) if agent else ("target", EGO)
            past = history[agent, seen[agent] > 0, :2]
            ahead = past[:0] if future is None or known is None else future[agent, known[agent] > 0, :2]
            if seen[agent, -1]:
                scene.boxes(history[agent, -1, :3], size, colour, name, frame=not agent)
            _track(scene, [past], [ahead], colour, frame=not agent, width=1.1 if agent else 2.2)
        scene.framed.append(np.array([(-40, -30), (40, 30)]))
    lanes, crossings = _get(sample, "lanes", None, None, (2, 3)), _get(sample, "crossings", None, 4, 2)
    if lanes is not None:
        scene.lines(list(lanes[..., :2]), "#bcc2cb", "lane", frame=seen is None, width=0.9, zorder=1)
    if crossings is not None:
        scene.areas(crossings, "#d9c98a", "crossing", zorder=1)


def _l5kit(scene: Scene, sample: Features) -> None:
    lines = []
    for part in ("history", "target"):
        positions = _get(sample, f"{part}_positions", None, 2)
        seen = None if positions is None else _get(sample, f"{part}_availabilities", len(positions))
        lines.append([] if positions is None else [positions if seen is None else positions[seen > 0]])
    if any(lines):
        extent = _get(sample, "extent", 3)
        scene.boxes((0, 0, 0), CAR if extent is None else extent[:2], EGO, "now")
        _track(scene, lines[0], [np.vstack([(0, 0), line]) for line in lines[1]], EGO, width=2.2)


def _nuplan(scene: Scene, sample: Features) -> None:
    features = [sample.get(name) for name in ("generic_agents", "agents")]
    feature = next((one for one in features if _get(one, "ego", None, (3, 7)) is not None), None)
    ego, future = _get(feature, "ego", None, (3, 7)), _get(sample.get("trajectory"), "data", None, 3)
    if ego is None and future is None:
        return
    scene.boxes((NUPLAN_AXLE, 0, 0), NUPLAN_EGO, EGO, "ego")
    ahead = [] if future is None else [np.vstack([(0, 0), future[:, :2]])]
    _track(scene, [] if ego is None else [ego[:, :2]], ahead, EGO, width=2.2)
    agents = feature.get("agents") if isinstance(feature, dict) else None
    kinds = agents if isinstance(agents, dict) else {"agent": agents}
    for kind in map(str, kinds):
        states = _get(kinds, kind, None, None, 8)  # (frames, agents, 8), the present last
        if states is not None and states.size:
            colour = NUPLAN_COLOURS.get(kind, VEHICLE if kind == "agent" else OTHER)
            name = "other" if colour == OTHER else kind.lower()
            near = np.hypot(*states[-1, :, :2].T) < 60
            for chosen, frame in ((states[:, near], True), (states[:, ~near], False)):
                scene.boxes(chosen[-1, :, :3], chosen[-1, :, 6:], colour, name, frame)
                _track(scene, list(chosen[..., :2].swapaxes(0, 1)), [], colour, frame=False)
    if (lanes := _get(sample.get("vector_map"), "coords", None, 2, 2)) is not None:
        scene.lines(list(lanes), "#bcc2cb", "lane", frame=False, width=0.9, zorder=1)


def _lidar(scene: Scene, sample: Features, tags: Tags) -> None:
    for name in ("xyz", "points"):
        points = _get(sample, name, None, (3, 4, 5, 6))
        if points is not None and (finite := np.isfinite(points[:, :3]).all(axis=1)).any():
            scene.cloud = points[finite, :3].astype(float)
            scene.framed.append(np.percentile(scene.cloud[:, :2], (0.3, 99.7), axis=0))
    boxes, box = _get(sample, "boxes", None, 7), _get(sample, "box", 7)
    if box is not None:
        scene.boxes(box[[0, 1, 6]], box[3:5], EGO, str(tags.get("class", "box")), fill=0.05)
    if boxes is not None:
        labels = _get(sample, "labels", len(boxes))
        numbers = np.zeros(len(boxes), int) if labels is None else labels.astype(int)
        for number in np.unique(numbers):
            chosen, name = boxes[numbers == number], "box" if labels is None else f"label {number}"
            scene.boxes(chosen[:, [0, 1, 6]], chosen[:, 3:5], LABELS[number % len(LABELS)], name, fill=0.2)
