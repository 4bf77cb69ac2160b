"""The job behind `kitti` and `waymo`: lidar frames in KITTI's layout, or the objects in them."""

from __future__ import annotations

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import ClassVar, Optional, TypeVar

import numpy as np

import featcache as fc
from featcache.recipes.common.dataset_files import files_below, folder_name, only, read, read_if_there
from featcache.recipes.common.geometry import Array
from featcache.recipes.lidar.kitti_text import parse_calibration, parse_labels
from featcache.recipes.lidar.points import in_range, make_pillars, points_in_boxes

T = TypeVar("T")

HELP = {
    "objects": "Build the object database, one sample per box, in place of frames.",
    "classes": "The classes that labels number. Any other class gets the number after the last.",
    "margin": "Metres added to a box's four upright sides when finding its points.",
    "point_range": "Crop to xmin,ymin,zmin,xmax,ymax,zmax in metres. Boxes are kept by their centre's x and y.",
    "pillars": "Add PointPillars' pillars. Without point_range, this crops to that model's usual range.",
    "pillar_size": "A pillar's side in metres.",
    "max_points": "Points kept in a pillar.",
    "max_pillars": "Pillars kept in a frame.",
}
_CALIBRATIONS: dict[tuple[type, bytes], dict[str, Array]] = {}


def setting(name: str, default: T) -> T:
    """A field with its help, so that a dataset can change the default alone."""
    return field(default=default, metadata={"help": HELP[name]})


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

    fetch = False  # the label and the calibration lie in other folders, so a copy of the scan alone would not do

    COLUMNS: ClassVar[int]  # of a point
    LABEL_FOLDER: ClassVar[str]
    MATRICES: ClassVar[dict[str, int]]  # the calibration's names, with their columns
    NEEDED: ClassVar[tuple[str, ...]]  # those without which a calibration is refused
    PILLAR_RANGE: ClassVar[tuple[float, ...]]

    @abstractmethod
    def centres(self, xyz: Array, heights: Array, calib: dict[str, Array]) -> Array:
        """The boxes' centres (M, 3) in the points' frame, from the labels' locations."""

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
        if len({name.casefold() for name in self.classes}) != len(self.classes):
            raise fc.UsageError(f"classes names a class twice: {', '.join(self.classes)}.")

    @property
    def pack(self) -> bool:
        """An object is small, and read whole. A frame's boxes are worth reading without its points."""
        return self.objects

    def expand(self, path: str) -> list[str]:
        # Other tools leave .bin files in a dataset too (gt_database, velodyne_reduced): take those only if given.
        def is_among_scans(name: str) -> bool:
            return path.rstrip("/") in (name, os.path.dirname(name)) or folder_name(name) == "velodyne"

        files = [name for name in files_below(path) if name.endswith(".bin") or (name != path and is_among_scans(name))]
        return only(files, lambda name: name.endswith(".bin") and is_among_scans(name))

    def companions(self, path: str) -> list[str]:
        folder, frame = _folder_and_frame(path)
        return [f"{folder}/{self.LABEL_FOLDER}/{frame}.txt", f"{folder}/calib/{frame}.txt"]

    def samples(self, path: str) -> Iterator[fc.Sample]:
        label_path, calib_path = self.companions(path)
        calib = self._read_calibration(calib_path)
        text = read_if_there(label_path)
        types, rows = parse_labels(text or b"", label_path)
        points = self._read_points(path)

        height, width, length = rows[:, 7:10].T
        try:
            centres = self.centres(rows[:, 10:13], height, calib)
        except np.linalg.LinAlgError:
            raise fc.Error(f"{calib_path}: the transform to the camera has no inverse. Restore the file.") from None
        boxes = np.column_stack([centres, length, width, height, -rows[:, 13] - np.pi / 2])
        numbers = {name.casefold(): number for number, name in enumerate(self.classes)}
        labels = np.array([numbers.get(name.casefold(), len(numbers)) for name in types], np.int64)
        difficulty = _difficulty(rows)
        limits = self.point_range or (self.PILLAR_RANGE if self.pillars else None)
        kept = np.flatnonzero(in_range(boxes, limits, axes=2)) if limits else np.arange(len(boxes))
        inside = points_in_boxes(points, boxes[kept], self.margin)
        boxes = boxes.astype(np.float32)

        folder, frame = _folder_and_frame(path)
        split = self.split(os.path.basename(folder), frame)
        key = f"testing/{frame}" if split == "testing" else frame  # that split's numbers start from 0 again
        tags: dict[str, int | str]
        if self.objects:
            for box, members in zip(kept.tolist(), inside):
                label, level = int(labels[box]), int(difficulty[box])
                name = self.classes[label] if label < len(self.classes) else types[box]
                tags = {"class": name, "points": len(members), "difficulty": level, "frame": key, "split": split}
                data = {"points": points.take(members, axis=0), "box": boxes[box], "label": label, "difficulty": level}
                yield fc.Sample(f"{key}/{box}", data, tags)
            return

        if limits:
            points = points.compress(in_range(points, limits), axis=0)
        data = {
            "points": points,
            "boxes": boxes[kept],
            "labels": labels[kept],
            "difficulty": difficulty[kept],
            "box_points": np.array([len(members) for members in inside], np.int64),
            "calib": calib,
        }
        if limits and self.pillars:
            data.update(make_pillars(points, limits, self.pillar_size, self.max_points, self.max_pillars))
        tags = {"split": split, "points": len(points), "boxes": len(kept), "labelled": text is not None}
        yield fc.Sample(key, data, tags)

    def _read_calibration(self, path: str) -> dict[str, Array]:
        # All the frames of one day's drives have the same text, and parsing it takes longer than cutting out a box.
        text = read(path, "the scan's calibration")
        if (type(self), text) not in _CALIBRATIONS:
            if len(_CALIBRATIONS) >= 64:
                _CALIBRATIONS.clear()
            _CALIBRATIONS[type(self), text] = parse_calibration(text, path, self.MATRICES, self.NEEDED)
        return {name: matrix.copy() for name, matrix in _CALIBRATIONS[type(self), text].items()}

    def _read_points(self, path: str) -> Array:
        data = read(path, "a scan")
        if not data or len(data) % (4 * self.COLUMNS):
            raise fc.Error(
                f"{path} is cut off, or is no scan of this dataset: its {len(data)} bytes are not a whole, positive "
                f"number of points of {self.COLUMNS} float32 values. Copy it again, or check the recipe."
            )
        points = np.frombuffer(data, "<f4").reshape(-1, self.COLUMNS)
        # The format has no header, but other bytes read as float32 soon give a wild number.
        start = points[:256, :3]
        if (np.abs(start[np.isfinite(start)]) > 1e5).any():
            raise fc.Error(
                f"{path} does not hold points of {self.COLUMNS} float32 values: read so, it has coordinates beyond "
                "100 km. Copy it again, or check the recipe."
            )
        return points


def _folder_and_frame(scan: str) -> tuple[str, str]:
    return os.path.dirname(os.path.dirname(scan)), os.path.basename(scan).removesuffix(".bin")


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
