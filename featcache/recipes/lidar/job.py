"""The job behind `kitti` and `waymo`: lidar frames in KITTI's layout, or the objects in them."""

from __future__ import annotations

import difflib
import functools
import logging
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, Optional, TypeVar

import numpy as np

import featcache as fc
from featcache.format.plan import Plan
from featcache.inputs.filesystem import public
from featcache.job.release1.errata import Erratum
from featcache.progress import say
from featcache.recipes.common.dataset_files import files_below, folder_name, only, read, read_if_there
from featcache.recipes.common.geometry import Array
from featcache.recipes.common.misread import misread_among
from featcache.recipes.lidar.frame import LidarFrame, beside, folder_and_frame, other_width, read_points
from featcache.recipes.lidar.image_sets import image_set_of, image_set_paths, listed_scans
from featcache.recipes.lidar.kitti_text import parse_calibration, parse_labels
from featcache.recipes.lidar.points import in_range, make_pillars, points_in_boxes

T = TypeVar("T")
log = logging.getLogger(__name__)

HELP = {
    "objects": "Build the object database, one sample per box, in place of frames.",
    "classes": "The classes, whose labels are 0, 1, 2 and so on. Any other class gets the number after the last.",
    "margin": "Metres added to a box's four upright sides when finding its points.",
    "point_range": "Crop to xmin,ymin,zmin,xmax,ymax,zmax in metres. Boxes are kept by their centre's x and y.",
    "pillars": "Add PointPillars' pillars. Without point_range, this crops to that model's usual range.",
    "pillar_size": "A pillar's side in metres.",
    "max_points": "Points kept in a pillar.",
    "max_pillars": "Pillars kept in a frame.",
    "image_sets": "Lists in ImageSets, such as train,val. The tag image_set says which of them names a frame.",
}
_CALIBRATIONS: dict[tuple[type, bytes], dict[str, Array]] = {}


def setting(name: str, default: T) -> T:
    """A field with its help, so that a dataset can change the default alone."""
    return field(default=default, metadata={"help": HELP[name]})


@functools.lru_cache(maxsize=1024)
def warn_once(message: str) -> None:
    """Once in each worker, for what may hold for every frame."""
    say(f"Warning: {message}")


class FrameBoxes(NamedTuple):
    """A frame's objects, without DontCare."""

    values: Array  # (M, 7), in the points' frame
    types: list[str]


@dataclass
class LidarJob(fc.Job, ABC):
    objects: bool = setting("objects", False)
    classes: tuple[str, ...] = setting("classes", ())
    margin: float = setting("margin", 0.0)
    point_range: Optional[tuple[float, ...]] = setting("point_range", None)
    pillars: bool = setting("pillars", False)
    pillar_size: float = setting("pillar_size", 0.16)
    max_points: int = setting("max_points", 32)
    max_pillars: int = setting("max_pillars", 40_000)
    image_sets: tuple[str, ...] = setting("image_sets", ())

    fetch = False  # the label and the calibration lie in other folders, so a copy of the scan alone would not do

    COLUMNS: ClassVar[int]  # of a point
    LABEL_FOLDER: ClassVar[str]
    MATRICES: ClassVar[dict[str, int]]  # the calibration's names, with their columns
    NEEDED: ClassVar[tuple[str, ...]]  # those without which a calibration is refused
    PILLAR_RANGE: ClassVar[tuple[float, ...]]

    @abstractmethod
    def _boxes(self, frame: LidarFrame) -> FrameBoxes:
        """Each dataset has its own way to locate a box."""

    @abstractmethod
    def _label_fault(self, frame: LidarFrame) -> str | None:
        """What the first release got wrong in the frame's labels."""

    def _visible_points(self, frame: LidarFrame) -> tuple[Array, dict[str, object]]:
        """The points that count, with any features that describe the view."""
        return frame.points, {}

    def _more_features(self, frame: LidarFrame, kept: Array) -> dict[str, object]:
        """Those of a frame that only one dataset has. `kept` numbers the boxes that the crop has left."""
        return {}

    def split(self, folder: str, frame: str) -> str:
        """A frame's split, from its name or that of the folder that holds `velodyne`."""
        return folder

    def __post_init__(self) -> None:
        limits = self.point_range
        if limits is not None and not (
            len(limits) == 6 and all(-math.inf < low < high < math.inf for low, high in zip(limits, limits[3:]))
        ):
            raise fc.UsageError(f"point_range is xmin,ymin,zmin,xmax,ymax,zmax, each min below its max; got {limits}.")
        if self.objects and self.pillars:
            raise fc.UsageError("Pillars are made of frames, not of objects. Set only one of pillars and objects.")
        if not 0 <= self.margin < math.inf:
            raise fc.UsageError(f"margin must be 0 or more metres; got {self.margin}.")
        for name in ("pillar_size", "max_points", "max_pillars"):
            if not 0 < getattr(self, name) < math.inf:
                raise fc.UsageError(f"{name} must be positive; got {getattr(self, name)}.")
            if not self.pillars and getattr(self, name) != getattr(type(self), name):
                log.warning(f"{name} has no effect without pillars=true.")
        if isinstance(self.classes, str):
            raise fc.UsageError(f"classes is a list of names, such as ('Car', 'Cyclist'); got {self.classes!r}.")
        if len({name.casefold() for name in self.classes}) != len(self.classes):
            raise fc.UsageError(f"classes names a class twice: {', '.join(self.classes)}.")
        if isinstance(self.image_sets, str) or any("/" in name or name.endswith(".txt") for name in self.image_sets):
            raise fc.UsageError(f"image_sets is a list of bare names, such as train,val; got {self.image_sets!r}.")

    @property
    def pack(self) -> bool:
        """An object is small, and read whole. A frame's boxes are worth reading without its points."""
        return self.objects

    def expand(self, path: str) -> list[str]:
        if (scans := listed_scans(path)) is not None:
            return scans

        # Other tools leave .bin files in a dataset too (gt_database, velodyne_reduced): take those only if given.
        def is_among_scans(name: str) -> bool:
            return path.rstrip("/") in (name, os.path.dirname(name)) or folder_name(name) == "velodyne"

        below = files_below(path)
        self._warn_of_unread_labels(below)
        files = [name for name in below if name.endswith(".bin") or (name != path and is_among_scans(name))]
        return only(files, lambda name: name.endswith(".bin") and is_among_scans(name))

    def _expands_list(self, path: str) -> bool:
        """Whether `@path` means the same as `path`: an image set names frames, and not files."""
        return listed_scans(path) is not None

    def _warn_of_unread_labels(self, files: Sequence[str]) -> None:
        """Other converters have other names for the folder, and a frame may rightly have no labels."""
        folders = {os.path.dirname(name) for name in files if name.endswith(".txt")}
        for folder in sorted(folders):
            split, name = os.path.split(folder)
            lacks_labels = f"{split}/calib" in folders and f"{split}/{self.LABEL_FOLDER}" not in folders
            if lacks_labels and name.startswith("label"):
                log.warning(
                    f"{public(folder)} is not read, so the frames beside it get no boxes. If it holds their labels, "
                    f"rename it to {self.LABEL_FOLDER}, or link it by that name."
                )

    def companions(self, path: str) -> list[str]:
        return [beside(path, self.LABEL_FOLDER), beside(path, "calib"), *image_set_paths(path, self.image_sets)]

    def samples(self, path: str) -> Iterator[fc.Sample]:
        frame = self._read(path)
        if width := other_width(frame.points):
            raise fc.Error(
                f"{path} holds points of {width} values, and this recipe reads {self.COLUMNS}. It is another "
                f"dataset in the same layout. Save its scans with {self.COLUMNS} columns, or write a job of your own."
            )
        boxes, types = self._boxes(frame)
        points, view = self._visible_points(frame)
        labels = self._labels(types)
        if not frame.labelled and self._is_for_training(path):
            warn_once(
                f"{public(os.path.dirname(beside(path, self.LABEL_FOLDER)))} lacks the labels of some or all frames. "
                "They get no boxes, and their tag `labelled` is False. Unpack the labels, and build again."
            )
        difficulty = _difficulty(frame.lines.with_boxes.rows)
        limits = self.point_range or (self.PILLAR_RANGE if self.pillars else None)
        kept = np.flatnonzero(in_range(boxes, limits, axes=2)) if limits else np.arange(len(boxes))
        inside = points_in_boxes(points, boxes[kept], self.margin)
        boxes = boxes.astype(np.float32)

        folder, frame_name = folder_and_frame(path)
        split = self.split(os.path.basename(folder), frame_name)
        key = f"testing/{frame_name}" if split == "testing" else frame_name  # that split's numbers start from 0 again
        listed = {"image_set": image_set_of(path, self.image_sets)} if self.image_sets else {}
        tags: dict[str, int | str]
        if self.objects:
            for box, members in zip(kept.tolist(), inside):
                label, level = int(labels[box]), int(difficulty[box])
                name = self.classes[label] if label < len(self.classes) else types[box]
                tags = {"class": name, "points": len(members), "difficulty": level, "frame": key, "split": split}
                data = {"points": points.take(members, axis=0), "box": boxes[box], "label": label, "difficulty": level}
                yield fc.Sample(f"{key}/{box}", data, {**tags, **listed})
            return

        if limits:
            points = points.compress(in_range(points, limits), axis=0)
        data = {
            "points": points,
            "boxes": boxes[kept],
            "labels": labels[kept],
            "difficulty": difficulty[kept],
            "box_points": np.array([len(members) for members in inside], np.int64),
            "calib": frame.calib,
            **view,
            **self._more_features(frame, kept),
        }
        if limits and self.pillars:
            data.update(make_pillars(points, limits, self.pillar_size, self.max_points, self.max_pillars))
        tags = {"split": split, "points": len(points), "boxes": len(kept), "labelled": frame.labelled}
        yield fc.Sample(key, data, {**tags, **listed})

    def _labels(self, types: Sequence[str]) -> Array:
        numbers = {name.casefold(): number for number, name in enumerate(self.classes)}
        for name in set(types):
            if name.casefold() not in numbers and _is_oversight(name, tuple(self.classes), type(self).classes):
                warn_once(
                    f"Boxes of the class {name} get the label {len(numbers)}, which stands for every class that is not "
                    f"in classes={','.join(self.classes)}. Add {name} there to give it a label of its own."
                )
        return np.array([numbers.get(name.casefold(), len(numbers)) for name in types], np.int64)

    def _is_for_training(self, scan: str) -> bool:
        """Whether its split is one that comes with labels."""
        folder, frame_name = folder_and_frame(scan)
        return self.split(os.path.basename(folder), frame_name).startswith(("train", "val"))

    def _erratum(self, plan: Plan, inputs: Sequence[object]) -> Erratum | None:
        def fault_of(path: str) -> str | None:
            frame = self._read(path)
            if width := other_width(frame.points):
                return (
                    f"The first release read {self.COLUMNS} values a point from scans that have {width}, such as "
                    f"{public(path)}. Those now fail."
                )
            return self._label_fault(frame)

        def batch_of(path: str) -> tuple[str, str]:
            return os.path.dirname(path), folder_and_frame(path)[1].rstrip("0123456789")

        return misread_among(plan, inputs, added_setting="image_sets", fault_of=fault_of, batch_of=batch_of)

    def _read(self, path: str) -> LidarFrame:
        calib = self._read_calibration(beside(path, "calib"))
        label_path = beside(path, self.LABEL_FOLDER)
        text = read_if_there(label_path)
        lines = parse_labels(text or b"", label_path)
        return LidarFrame(path, read_points(path, self.COLUMNS), calib, lines, labelled=text is not None)

    def _read_calibration(self, path: str) -> dict[str, Array]:
        # All the frames of one day's drives have the same text, and parsing it takes longer than cutting out a box.
        text = read(path, "the scan's calibration")
        if (type(self), text) not in _CALIBRATIONS:
            if len(_CALIBRATIONS) >= 64:
                _CALIBRATIONS.clear()
            _CALIBRATIONS[type(self), text] = parse_calibration(text, path, self.MATRICES, self.NEEDED)
        return {name: matrix.copy() for name, matrix in _CALIBRATIONS[type(self), text].items()}


@functools.lru_cache(maxsize=1024)
def _is_oversight(left_out: str, classes: tuple[str, ...], usual: tuple[str, ...]) -> bool:
    """Whether a class is missing from `classes` by a slip, or because the data is not the usual dataset."""
    alike = difflib.get_close_matches(left_out.casefold(), [name.casefold() for name in classes], cutoff=0.8)
    return classes == usual or bool(alike)


def _difficulty(rows: Array) -> Array:
    """KITTI's levels, as OpenPCDet and Open3D-ML work them out: 0 easy, 1 moderate, 2 hard, -1 none of them."""
    levels = []
    for truncated, occluded, _, _, top, _, bottom, *_ in rows.tolist():
        met = (
            level
            for level, (least_pixels, most_truncated) in enumerate(((40, 0.15), (25, 0.3), (25, 0.5)))
            if bottom - top + 1 >= least_pixels and truncated <= most_truncated and occluded <= level
        )
        levels.append(next(met, -1))
    return np.array(levels, np.int64)
